"""What a careful user writes: hooks, cells batched, keys and values cached up to the patched token,
two logits.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from benchmarks.peers.common import Prompts, answer_and_foil, path_of, twin_of
from gps_metrics import Head
from gps_metrics.data.sites import Site

TOKENS_AT_ONCE = 256


class WithHooks:
    def __init__(self, module: Any, prompts: Prompts) -> None:
        self._module, self._prompts = twin_of(module, "sdpa"), prompts

    def _hook(self, site: Site, visit: Callable[[Tensor], None]) -> Any:
        part = self._module.get_submodule(path_of(self._module, site))
        if isinstance(site, Head):
            return part.register_forward_pre_hook(lambda _, inputs: visit(inputs[0]))
        return part.register_forward_hook(lambda _, __, output: visit(output))

    def _logit_diffs(self, row: int, states: Tensor) -> Tensor:
        (answer,), (foil,) = answer_and_foil(self._prompts.items[row])
        weight = self._module.get_output_embeddings().weight
        return states.float() @ (weight[answer].float() - weight[foil].float())

    def prepare(self, sites: Sequence[Site]) -> None:
        decoder, prompts = self._module.get_decoder(), self._prompts
        self._clean: dict[int, Tensor] = {}
        with ExitStack() as hooks:
            for layer, site in {site.layer: site for site in sites}.items():
                hooks.enter_context(self._hook(site, partial(self._clean.__setitem__, layer)))
            decoder(prompts.tokens("clean"), use_cache=False)
        output = decoder(prompts.tokens("corrupted"), use_cache=True)
        self._cache = output.past_key_values
        states = [
            output.last_hidden_state[row, len(i.prompt("corrupted")) - 1]
            for row, i in enumerate(prompts.items)
        ]
        self._unpatched = torch.stack(
            [self._logit_diffs(row, state) for row, state in enumerate(states)]
        )

    def shifts(self, sites: Sequence[Site]) -> Tensor:
        patched = torch.zeros(len(sites), len(self._prompts.items))
        for row, item in enumerate(self._prompts.items):
            by_token = defaultdict(list)
            for number, site in enumerate(sites):
                by_token[self._prompts.at(site, "corrupted")[1][row]].append(number)
            for token, numbers in by_token.items():
                at_once = min(64, max(1, TOKENS_AT_ONCE // (len(item.prompt("corrupted")) - token)))
                for start in range(0, len(numbers), at_once):
                    some = numbers[start : start + at_once]
                    patched[some, row] = self._batch(row, token, [sites[number] for number in some])
        return patched - self._unpatched

    def _batch(self, row: int, token: int, sites: list[Site]) -> Tensor:
        prompts, cache = self._prompts, DynamicCache()
        for number, layer in enumerate(self._cache.layers if token else []):
            earlier = (
                each[row, :, :token].expand(len(sites), -1, -1, -1)
                for each in (layer.keys, layer.values)
            )
            cache.update(next(earlier), next(earlier), number)

        def write(place: int, site: Site, activation: Tensor) -> None:
            donor = self._clean[site.layer][row, prompts.at(site, "clean")[1][row]]
            prompts.part(site, activation)[place, 0] = prompts.part(site, donor)

        rest = torch.tensor([prompts.items[row].prompt("corrupted")[token:]] * len(sites))
        with ExitStack() as hooks:
            for place, site in enumerate(sites):
                hooks.enter_context(self._hook(site, partial(write, place, site)))
            states = self._module.get_decoder()(rest, past_key_values=cache).last_hidden_state[
                :, -1
            ]
        return self._logit_diffs(row, states)
