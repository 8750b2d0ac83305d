"""Before an executor is trusted with a model, it must reproduce the model's own forward pass."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import AttnOut, Head, HeadInput, Key, Query, Site, Value
from gps_metrics.engine.layout import Layout
from gps_metrics.engine.plain import plain_logits
from gps_metrics.engine.probe import Probe
from gps_metrics.engine.request import (
    FINAL_STATE,
    Edit,
    Executor,
    Needs,
    Pattern,
    Prompt,
    Readout,
    Request,
    Runs,
    Unsupported,
)
from gps_metrics.engine.unembedding import logits_of, require_finite

SAMPLE_TOKENS = 10
_LOGITS_COMPARED = 256
# The rounding error that is allowed, as a share of the spread of what is compared.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}


class SelfCheck:
    """Checks on three prompts that are made from `sample`. Each raises `Unsupported` if it fails.

    Every executor is held to plain passes, and the others also to `general`.
    """

    def __init__(
        self, module: Any, layout: Layout, probe: Probe, general: Executor, sample: Prompt
    ) -> None:
        self._module, self._layout, self._probe, self._general = module, layout, probe, general
        self._target, self._donor = sample, sample[:3] + sample[:2:-1]
        self._short = sample[:2] + sample[-3:]
        self._edited_token = [len(sample) - 3]
        stride = max(1, probe.n_logits // _LOGITS_COMPARED)
        self._compared_tokens = list(range(0, probe.n_logits, stride))

    def logits(self, executor: Executor, model_name: str) -> None:
        """Prompts of unequal length in one batch give the logits that each gives alone."""
        prompts = [self._target, self._donor, self._short]
        alone = torch.cat([plain_logits(self._module, each, len(each)) for each in prompts])
        expected = require_finite(alone, model_name)[:, self._compared_tokens]
        _, runs = next(executor.batches([prompts], Needs()))
        found = self._logits(runs, [_at_every_token(prompt) for prompt in prompts])
        self._require_close(found, expected, "its logits")

    def alone(self, executor: Executor, site: Site) -> None:
        """Sites like this one, in every layer that has one, do what that kind must."""
        sites = self._in_every_layer(site)
        if isinstance(site, Pattern):
            self._patterns(executor, sites)
            return
        # A positive control: an edit that the model went on to ignore would measure 0.
        changed = self._patched(executor, sites, lambda values: 1 - values)
        if changed.equal(self._patched(executor, sites)):
            raise Unsupported(f"an edit of its {type(site).__name__} changes nothing")
        if isinstance(site, AttnOut):
            self._require_made_by_heads(executor, sites)
        # The general executor edits the attention function's very arguments, and needs no proof.
        if isinstance(site, HeadInput) and executor is not self._general:
            self._require_inputs_of_head(executor, Head(site.layer, site.head))

    def against_general(self, executor: Executor, site: Site) -> None:
        """Sites like this one, in every layer that has one, give the general executor's results."""
        sites = self._in_every_layer(site)
        measure = self._patterns if isinstance(site, Pattern) else self._patched
        found, expected = (measure(each, sites) for each in (executor, self._general))
        self._require_close(found, expected, f"its results for {type(site).__name__}")

    def _require_inputs_of_head(self, executor: Executor, head: Head) -> None:
        """Patching all that a head reads, at every token, equals patching its output."""
        inputs = [kind(head.layer, head.head) for kind in (Query, Key, Value)]
        patched = partial(self._patched, executor, tokens=range(len(self._target)))
        self._require_close(patched(inputs), patched([head]), "its patches of a head's inputs")

    def _require_made_by_heads(self, executor: Executor, outputs: Sequence[Site]) -> None:
        """Patching all heads equals patching attention's output, unless that holds more."""
        some = outputs[:: max(1, len(outputs) - 1)]  # the first and the last
        n_heads = [block.n_heads for block in self._layout.blocks]
        heads = [Head(site.layer, head) for site in some for head in range(n_heads[site.layer])]
        found, expected = (self._patched(executor, sites) for sites in (some, heads))
        self._require_close(found, expected, "its patches of AttnOut and of all heads together")

    def _in_every_layer(self, site: Site) -> list[Site]:
        sites = []
        for layer in range(len(self._layout.blocks)):
            with suppress(Unsupported):
                self._layout.tap(moved := replace(site, layer=layer))
                sites.append(moved)
        return sites

    def _runs(self, executor: Executor, sites: Sequence[Site]) -> Runs:
        _, runs = next(executor.batches([[self._target, self._donor]], Needs(sites)))
        return runs

    def _patched(
        self,
        executor: Executor,
        sites: Sequence[Site],
        change: Callable[[Tensor], Tensor] = lambda values: values,
        tokens: Sequence[int] = (),
    ) -> Tensor:
        """The target's logits, when the sites get the donor's activations: at one token, or those."""
        runs, at = self._runs(executor, sites), tokens or self._edited_token
        edits = [Edit(site, at, change(runs.read(self._donor, site, at))) for site in sites]
        return self._logits(runs, [_at_every_token(self._target, edits)])

    def _patterns(self, executor: Executor, heads: Sequence[Site]) -> Tensor:
        readouts = [Readout(head, self._edited_token) for head in heads]
        (patterns,) = self._runs(executor, heads).answer([Request(self._target, readouts)])
        return torch.cat([pattern.float().cpu() for pattern in patterns])

    def _logits(self, runs: Runs, requests: Sequence[Request]) -> Tensor:
        states = torch.cat([state for (state,) in runs.answer(requests)])
        return logits_of(self._probe, states, self._compared_tokens)

    def _require_close(self, found: Tensor, expected: Tensor, subject: str) -> None:
        error = (found - expected).square().mean(dim=1).sqrt().max()
        if not error <= _TOLERANCE[self._module.dtype] * expected.std(dim=1).max():
            raise Unsupported(f"{subject} are off by {error:.2g} in a trial")


def _at_every_token(prompt: Prompt, edits: Sequence[Edit] = ()) -> Request:
    return Request(prompt, [Readout(FINAL_STATE, range(len(prompt)))], edits)
