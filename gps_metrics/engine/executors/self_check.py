"""Before an executor is trusted with a model, it must reproduce the model's own forward pass."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import AttnOut, Head, HeadInput, Key, Query, Site, Value
from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.executors.edges.wiring import Ablation, Wiring
from gps_metrics.engine.executors.plain import plain_logits
from gps_metrics.engine.numerics.unembedding import logits_of, require_finite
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
    Whole,
)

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
        self._edited = [len(sample) - 3]
        stride = max(1, probe.n_logits // _LOGITS_COMPARED)
        self._compared_tokens = list(range(0, probe.n_logits, stride))

    def logits(self, executor: Executor, model_name: str) -> None:
        """Prompts of unequal length in one batch give the logits that each gives alone."""
        prompts = [self._target, self._donor, self._short]
        alone = torch.cat([plain_logits(self._module, each, len(each)) for each in prompts])
        expected = require_finite(alone, model_name)[:, self._compared_tokens]
        _, runs = next(executor.batches([prompts], Needs()))
        requests = [Request(each, [Readout(FINAL_STATE, range(len(each)))]) for each in prompts]
        self._require_close(torch.cat(self._logits(runs, requests)), expected, "its logits")

    def alone(self, executor: Executor, site: Site) -> None:
        """Sites like this one, in every layer that has one, do what that kind must."""
        sites = self._in_every_layer(site)
        if isinstance(site, Pattern):
            self._patterns(executor, sites)
            return
        # A positive control: an edit that the model went on to ignore would measure 0.
        runs = self._runs(executor, sites)
        edits = self._from_donor(runs, sites, self._edited)
        read = partial(runs.read, self._donor, indices=self._edited)
        # Of all their kind, since one head or neuron may have been pruned from every layer.
        others = [Edit(each, self._edited, 1 - read(each)) for each in map(Whole.around, sites)]
        # In passes of their own, where equal activations give equal bits.
        if torch.equal(*self._patched(runs, edits), *self._patched(runs, others)):
            raise Unsupported(f"an edit of its {type(site).__name__} changes nothing")

        if isinstance(site, AttnOut):
            outputs = sites[:: max(1, len(sites) - 1)]  # the first and the last
            n_heads = {each.layer: self._layout.blocks[each.layer].n_heads for each in outputs}
            heads = [Head(layer, head) for layer in n_heads for head in range(n_heads[layer])]
            subject = "its patches of AttnOut and of all heads together"
            self._require_same_effect(executor, outputs, heads, self._edited, subject)
        # The general executor edits the attention function's very arguments, and needs no proof.
        if isinstance(site, HeadInput) and executor is not self._general:
            head, *inputs = (kind(site.layer, site.head) for kind in (Head, Query, Key, Value))
            subject = "its patches of a head and of all that it reads"
            self._require_same_effect(executor, inputs, [head], range(len(self._target)), subject)

    def against_general(self, executor: Executor, site: Site) -> None:
        """Sites like this one, in every layer that has one, give the general executor's results."""
        sites = self._in_every_layer(site)

        def result(tried: Executor) -> Tensor:
            if isinstance(site, Pattern):
                return self._patterns(tried, sites)
            runs = self._runs(tried, sites)
            return self._patched(runs, self._from_donor(runs, sites, self._edited))[0]

        subject = f"its results for {type(site).__name__}"
        self._require_close(result(executor), result(self._general), subject)

    def edges(self, wiring: Wiring) -> None:
        """All edges give the model's own run, and none, or none to the output, the donor's."""
        ablated, at_every_token = wiring.outputs([self._donor]), torch.ones(1, len(self._target))
        every_edge = torch.ones(wiring.graph.exists.shape)
        # Only this one needs the sources to add up, since without edges they do not change.
        all_but_the_last = every_edge.index_fill(0, torch.tensor([len(every_edge) - 1]), 0)
        trials = {
            every_edge: self._target,
            all_but_the_last: self._donor,
            0 * every_edge: self._donor,
        }
        for kept, prompt in trials.items():
            (states,) = wiring.final_states([self._target], Ablation(ablated, at_every_token, kept))
            expected = plain_logits(self._module, prompt, len(prompt))[:, self._compared_tokens]
            found = logits_of(self._probe, states, self._compared_tokens)
            self._require_close(found, expected, "its logits, taken as a sum over edges,")

    def width_of(self, site: Site) -> int:
        """How many numbers the site has at a token."""
        return self._runs(self._general, [site]).read(self._target, site, [0]).shape[1]

    def _require_same_effect(
        self,
        executor: Executor,
        sites: Sequence[Site],
        others: Sequence[Site],
        tokens: Sequence[int],
        subject: str,
    ) -> None:
        runs = self._runs(executor, [*sites, *others])
        edits = [self._from_donor(runs, group, tokens) for group in (sites, others)]
        found, expected = self._patched(runs, *edits)
        self._require_close(found, expected, subject)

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

    def _from_donor(self, runs: Runs, sites: Sequence[Site], tokens: Sequence[int]) -> list[Edit]:
        return [Edit(site, tokens, runs.read(self._donor, site, tokens)) for site in sites]

    def _patched(self, runs: Runs, *patches: Sequence[Edit]) -> list[Tensor]:
        """The target's logits under each patch, from the edited token on."""
        reached = Readout(FINAL_STATE, range(self._edited[0], len(self._target)))
        return self._logits(runs, [Request(self._target, [reached], edits) for edits in patches])

    def _patterns(self, executor: Executor, heads: Sequence[Site]) -> Tensor:
        readouts = [Readout(head, self._edited) for head in heads]
        (patterns,) = self._runs(executor, heads).answer([Request(self._target, readouts)])
        return torch.cat([pattern.float().cpu() for pattern in patterns])

    def _logits(self, runs: Runs, requests: Sequence[Request]) -> list[Tensor]:
        answers = runs.answer(requests)
        return [logits_of(self._probe, states, self._compared_tokens) for (states,) in answers]

    def _require_close(self, found: Tensor, expected: Tensor, subject: str) -> None:
        error, spread = (found - expected).square().mean().sqrt(), expected.std(dim=1).max()
        if not error <= _TOLERANCE[self._module.dtype] * spread:
            raise Unsupported(f"{subject} are off by {error:.2g} in a trial")
