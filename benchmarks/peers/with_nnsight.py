"""nnsight's recipe for a map of cells: save the clean run once, then batch cells as invokes of one
trace.
"""

from collections.abc import Sequence
from typing import Any

import nnsight
import torch
from torch import Tensor

from benchmarks.peers.common import Prompts, path_of, twin_of
from gps_metrics import Head
from gps_metrics.data.sites import Site

TOKENS_AT_ONCE = 512


class WithNnsight:
    def __init__(self, module: Any, prompts: Prompts) -> None:
        tokenizer = prompts.items[0]._encoder.tokenizer
        self._model = nnsight.TransformersModel(twin_of(module, "sdpa"), tokenizer=tokenizer)
        self._module, self._prompts = module, prompts

    def _activation(self, site: Site) -> Tensor:
        part = self._model.get(path_of(self._module, site))
        return part.input if isinstance(site, Head) else part.output

    def prepare(self, sites: Sequence[Site]) -> None:
        of_layer = {site.layer: site for site in sites}
        with self._model.trace(self._prompts.tokens("clean")):
            clean = nnsight.save(
                {layer: self._activation(of_layer[layer]) for layer in sorted(of_layer)}
            )
        with self._model.trace(self._prompts.tokens("corrupted")):
            unpatched = nnsight.save(self._prompts.logit_diffs(self._model.output.logits))
        self._clean, self._unpatched = clean, unpatched

    def shifts(self, sites: Sequence[Site]) -> Tensor:
        prompts, tokens, patched = self._prompts, self._prompts.tokens("corrupted"), []
        at_once = max(1, TOKENS_AT_ONCE // tokens.numel())
        for start in range(0, len(sites), at_once):
            with self._model.trace() as tracer:
                found = nnsight.save({})
                for site in sites[start : start + at_once]:
                    with tracer.invoke(tokens):
                        donor = prompts.part(site, self._clean[site.layer])[
                            prompts.at(site, "clean")
                        ]
                        prompts.part(site, self._activation(site))[
                            prompts.at(site, "corrupted")
                        ] = donor
                        found[site] = prompts.logit_diffs(self._model.output.logits)
            patched += [found[site] for site in sites[start : start + at_once]]
        return torch.stack(patched) - self._unpatched
