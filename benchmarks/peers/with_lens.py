"""TransformerLens's own patching loop: a full forward pass for each site,
batched over the prompts.
"""

import contextlib
import io
from collections.abc import Sequence
from typing import Any

import pandas
from torch import Tensor

from benchmarks.peers.common import Prompts, twin_of
from gps_metrics import Head
from gps_metrics.data.sites import Site


class WithLens:
    def __init__(self, module: Any, prompts: Prompts) -> None:
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        twin = twin_of(module, "eager")
        self._bridge = build_bridge_from_module(
            twin, type(module).__name__, hf_config=twin.config
        ).eval()
        self._prompts = prompts

    def prepare(self, sites: Sequence[Site]) -> None:
        self._kind = "z" if isinstance(sites[0], Head) else "resid_post"
        names = [
            f"blocks.{site.layer}.{'attn.' * isinstance(site, Head)}hook_{self._kind}"
            for site in sites
        ]
        _, self._clean = self._bridge.run_with_cache(
            self._prompts.tokens("clean"), names_filter=sorted(set(names))
        )
        self._unpatched = self._prompts.logit_diffs(self._bridge(self._prompts.tokens("corrupted")))

    def shifts(self, sites: Sequence[Site]) -> Tensor:
        from transformer_lens.patching import generic_activation_patch

        prompts = self._prompts

        # The stock setters need the word at one index in every prompt.
        def set_site(corrupted: Tensor, index: list[int], clean: Tensor) -> Tensor:
            site = sites[index[1]]
            head = (site.head,) if isinstance(site, Head) else ()
            corrupted[*prompts.at(site, "corrupted"), *head] = clean[
                *prompts.at(site, "clean"), *head
            ]
            return corrupted

        cells = pandas.DataFrame(
            {"layer": [site.layer for site in sites], "number": range(len(sites))}
        )
        with contextlib.redirect_stderr(io.StringIO()):  # its progress bar
            patched = generic_activation_patch(
                self._bridge,
                prompts.tokens("corrupted"),
                self._clean,
                prompts.logit_diffs,
                set_site,
                self._kind,
                index_df=cells,
                reduce="none",
            )
        return patched.values - self._unpatched
