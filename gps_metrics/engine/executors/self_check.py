"""Before an executor is trusted with a model, it must reproduce the model's own forward pass."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import suppress
from functools import partial
from itertools import cycle
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import (
    AttnOut,
    Embed,
    Flow,
    Head,
    HeadInput,
    Key,
    MlpIn,
    Pattern,
    Query,
    ResidPost,
    Site,
    Value,
    as_sites,
)
from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.anatomy.stored_weights import first_quantised_part
from gps_metrics.engine.anatomy.user_hooks import hooks_in
from gps_metrics.engine.executors.edges.executor import EdgeExecutor
from gps_metrics.engine.executors.general.forward_pass import kernel_of
from gps_metrics.engine.executors.passes import plain_logits
from gps_metrics.engine.executors.trials import LOGITS, cut_has_its_effect
from gps_metrics.engine.numerics.settings import eager_attention
from gps_metrics.engine.numerics.transfers import to_host
from gps_metrics.engine.numerics.unembedding import logits_of, require_finite
from gps_metrics.engine.request import (
    FINAL_STATE,
    Blocking,
    Edit,
    EditedToken,
    Executor,
    KeptEdges,
    Needs,
    Prompt,
    Readout,
    Request,
    Runs,
    Unsupported,
    Weights,
    Whole,
)

SAMPLE_TOKENS = 10
_LOGITS_COMPARED = 256
# This share of features may be so near 0 that rounding alone makes them differ between tokens.
_MOST_VARYING = 0.01
# Each token of a trial's prompts is in one of two sources. They take turns, so that even a short
# window has both. The first token, which a block must spare, is in the other.
_SOURCE, _OTHER_SOURCE = "odd", "even"


def in_trial(site: Site, source: str = _SOURCE) -> Site:
    """The site as trials have it: a flow from the tokens that they mark."""
    return type(site)(site.part_of, source) if isinstance(site, Flow) else site


class SelfCheck:
    """Checks on three prompts that are made from `sample`. Each raises `Unsupported` if it fails.

    Every executor is held to plain passes, and the others also to `general`.
    """

    def __init__(
        self, module: Any, layout: Layout, probe: Probe, general: Executor, sample: Prompt
    ) -> None:
        self._module, self._layout, self._probe, self._general = module, layout, probe, general
        self._target, self._donor = _marked(sample), _marked(sample[:3] + sample[:2:-1])
        self._short = sample[:2] + sample[-3:]
        self._edited = [len(sample) - 3]
        stride = max(1, probe.n_logits // _LOGITS_COMPARED)
        self._compared_tokens = list(range(0, probe.n_logits, stride))
        self._shared: dict[Hashable, Tensor] = {}

    def forget_passes(self) -> None:
        """Checks share the passes that they compare with, until the weights may have changed."""
        self._shared = {}

    def logits(self, executor: Executor, model_name: str) -> None:
        """Prompts of unequal length in one batch give the logits that each gives alone."""
        prompts = [self._target, self._donor, self._short]
        alone = torch.cat(list(map(self._plain_logits, prompts)))
        expected = require_finite(alone, model_name)[:, self._compared_tokens]
        _, runs = next(executor.batches([prompts], Needs()))
        requests = [Request(each, [Readout(FINAL_STATE, range(len(each)))]) for each in prompts]
        self._require_close(torch.cat(self._logits(runs, requests)), expected, "its logits")

    def eager_attention(self) -> None:
        """It gives what the model's own kernel gives, which may lack a soft cap, say."""
        logits = partial(self._plain_logits, self._target)
        expected = logits()[:, self._compared_tokens]
        with eager_attention(self._module):
            found = logits()[:, self._compared_tokens]
        subject = "this needs eager attention, under which its logits"
        self._require_close(found, expected, subject)

    def alone(self, executor: Executor, site: Site) -> None:
        """Sites like this one, in every layer that has one, do what that kind must."""
        sites = self._in_every_layer(site)
        if isinstance(site, Weights):
            self._patterns(executor, sites)
            return
        if isinstance(site, Blocking):
            self._require_blocked(executor, sites)
            return
        self._require_an_effect(executor, sites)
        if isinstance(site, Flow):
            self._require_flows_to_add_up(executor, sites)
        if isinstance(site, Pattern):
            self._require_weighted_sums(executor, sites)
        if isinstance(site, AttnOut):
            outputs = sites[:: max(1, len(sites) - 1)]  # the first and the last
            n_heads = {each.layer: self._layout.blocks[each.layer].n_heads for each in outputs}
            heads = [Head(layer, head) for layer in n_heads for head in range(n_heads[layer])]
            subject = "its patches of AttnOut and of all heads together"
            # A quantised projection may round one token's heads by a scale that the others set.
            tokens = (
                range(len(self._target)) if first_quantised_part(self._module) else self._edited
            )
            self._require_same_effect(executor, outputs, heads, tokens, subject)
        # The general executor edits the attention function's very arguments, and needs no proof.
        if isinstance(site, HeadInput) and executor is not self._general:
            head, *inputs = (kind(site.layer, site.head) for kind in (Head, Query, Key, Value))
            subject = "its patches of a head and of all that it reads"
            self._require_same_effect(executor, inputs, [head], range(len(self._target)), subject)

    def against_general(self, executor: Executor, site: Site) -> None:
        """Sites like this one, in every layer that has one, give the general executor's results."""
        sites = self._in_every_layer(site)

        def result(tried: Executor) -> Tensor:
            if isinstance(site, Weights):
                return self._patterns(tried, sites)
            if isinstance(site, Blocking):
                return self._patched(self._runs(tried, sites), self._blocking(sites))[0]
            return self._with_donors(tried, sites)

        subject = f"its results for {type(site).__name__}"
        self._require_close(result(executor), result(self._general), subject)

    def samples(self, site: Site) -> dict[Place, Tensor]:
        """What the places of that kind of site have in the sample prompt, as [token, feature]."""
        wholes = list(map(Whole.around, self._in_every_layer(site)))
        runs, tokens = self._runs(self._general, wholes), range(len(self._target))
        address_of = self._layout.address
        return {address_of(each).place: runs.read(self._target, each, tokens) for each in wholes}

    def places_by_index(self, site: Site) -> set[Place]:
        """The places of that kind of site that have their token's index in them, as by rotation.

        Each layer is given one input at all tokens. Only such places then differ between tokens.
        """
        wholes = list(map(Whole.around, self._in_every_layer(site)))
        tokens = range(len(self._target))
        inputs = [ResidPost(each.layer - 1) if each.layer else Embed() for each in wholes]
        runs, second = self._runs(self._general, [*inputs, *wholes]), [1] * len(tokens)
        alike = [Edit(each, tokens, runs.read(self._target, each, second)) for each in inputs]
        request = Request(self._target, [Readout(each, tokens) for each in wholes], alike)
        (answers,), allowed = runs.answer([request]), LOGITS.allowed(self._module.dtype)

        def varies(rows: Tensor) -> bool:
            # Each feature by its own size, since those that are not rotated may be far larger.
            is_constant = (rows - rows[0]).abs().amax(dim=0) <= allowed * rows.abs().amax(dim=0)
            return bool((~is_constant).float().mean() > _MOST_VARYING)

        by_whole = zip(wholes, to_host(answers), strict=True)
        return {self._layout.address(whole).place for whole, rows in by_whole if varies(rows)}

    def edges(self, executor: EdgeExecutor) -> None:
        """Cutting edges gives what the general executor gives, where that can say the same.

        All the edges into a target are that target, and all those from a source are that source.
        """
        graph, tokens = executor.graph, range(len(self._target))
        sources = [Embed(), *as_sites(graph.sources[1:])]
        targets = [*as_sites(graph.targets[:-1]), ResidPost(len(self._layout.blocks) - 1)]
        runs = self._runs(executor, [*sources, *targets])
        from_donor = self._from_donor(runs, sources, tokens)

        def cut(sites: Collection[Site]) -> Tensor:
            """The logits, with all the edges into those sites and from them cut."""
            is_target, is_source = (
                torch.tensor([each in sites for each in ends]) for ends in (targets, sources)
            )
            cells = (graph.exists & (is_target[:, None] | is_source)).flatten().nonzero()[:, 0]
            kept = KeptEdges(cells, weights=0, others=1)
            return self._patched(runs, from_donor, kept_edges=kept)[0]

        (intact,) = self._patched(runs, [])
        (all_kept,) = self._patched(runs, from_donor, kept_edges=KeptEdges(graph.every_cell()))
        self._require_close(all_kept, intact, "its logits, taken as a sum over edges,")
        # Every other head, so that one which got its neighbour's input would show.
        cuts: dict[str, Sequence[Site]] = {
            f"into its {kind.__name__}": [t for t in targets if type(t) is kind and t.part % 2 == 0]
            for kind in (Query, Key, Value, MlpIn, ResidPost)
        }
        cuts["from its heads and MLPs"] = sources[1::2]
        for name, sites in cuts.items():
            (patched,) = self._patched(runs, self._from_donor(runs, sites, tokens))
            by_edges, subject = cut(set(sites)), f"its logits without the edges {name}"
            self._require_close(by_edges, patched, subject)
            if not cut_has_its_effect(by_edges, patched, all_kept, intact):
                raise Unsupported(f"{subject} do not move as they should in a trial")

    def _require_an_effect(self, executor: Executor, sites: Sequence[Site]) -> None:
        """A positive control: an edit that the model went on to ignore would measure 0."""
        runs = self._runs(executor, sites)
        patched, (intact,) = self._with_donors(executor, sites, runs), self._patched(runs, [])
        if LOGITS.error(patched, intact) > LOGITS.allowed(self._module.dtype):
            return
        # That could be rounding. But two edited passes of one shape give equal bits, if neither
        # edit counts. This one is of all their kind, since a head may be pruned from every layer.
        read = partial(runs.read, self._donor, indices=self._edited)
        others = [Edit(each, self._edited, 1 - read(each)) for each in map(Whole.around, sites)]
        if patched.equal(*self._patched(runs, others)):
            raise Unsupported(f"an edit of its {type(sites[0]).__name__} changes nothing")

    def _require_flows_to_add_up(self, executor: Executor, flows: Sequence[Site]) -> None:
        """They do not where a gate follows the attention function, or a key is no token's."""
        others = [in_trial(flow, _OTHER_SOURCE) for flow in flows]
        heads = [Head(flow.layer, flow.part) for flow in flows]
        runs, tokens = self._runs(executor, [*flows, *others, *heads]), range(len(self._target))
        odd, even, whole = (
            torch.cat(to_host([runs.read(self._target, site, tokens) for site in sites]), dim=1)
            for sites in (flows, others, heads)
        )
        subject = "the sums of its heads' flows"
        if odd[0].any() or odd.shape != whole.shape:  # the first token sees only itself
            raise Unsupported(f"{subject} are not those heads")
        self._require_close(odd.float() + even.float(), whole.float(), subject)

    def _require_weighted_sums(self, executor: Executor, patterns: Sequence[Site]) -> None:
        """Without its weights a head gives nothing, or else it has another way to the values."""
        heads = [Head(pattern.layer, pattern.part) for pattern in patterns]
        zeroed = (
            [Edit(site, self._edited, torch.zeros_like) for site in sites]
            for sites in (patterns, heads)
        )
        runs = self._runs(executor, [*patterns, *heads])
        if any(runs.read(self._target, pattern, [0])[:, 1:].any() for pattern in patterns):
            raise Unsupported("its heads attend to later tokens too")
        logits, expected = self._patched(runs, *zeroed)
        self._require_close(logits, expected, "its logits without patterns and without their heads")

    def _require_blocked(self, executor: Executor, switches: Sequence[Site]) -> None:
        """Nothing at all then flows from the source."""
        flows = [Flow(Head(each.layer, each.part), _SOURCE) for each in switches]
        readouts = [Readout(flow, self._edited) for flow in flows]
        requests = [Request(self._target, readouts, x) for x in ((), self._blocking(switches))]
        intact, blocked = self._runs(executor, [*switches, *flows]).answer(requests)
        if any(each.any() for each in blocked) or not any(each.any() for each in intact):
            raise Unsupported("its attention does not go by the mask that it is given")

    def _blocking(self, switches: Sequence[Site]) -> list[Edit]:
        return [Edit(switch, self._edited, torch.ones_like) for switch in switches]

    def _with_donors(
        self, executor: Executor, sites: Sequence[Site], runs: Runs | None = None
    ) -> Tensor:
        """The target's logits, with the donor's values at those sites in one token."""

        def logits() -> Tensor:
            its_runs = runs or self._runs(executor, sites)
            return self._patched(its_runs, self._from_donor(its_runs, sites, self._edited))[0]

        return self._once((executor, *sites), logits)

    def _plain_logits(self, prompt: Prompt) -> Tensor:
        return self._once(prompt, partial(plain_logits, self._module, prompt, len(prompt)))

    def _once(self, what: Hashable, compute: Callable[[], Tensor]) -> Tensor:
        key = what, kernel_of(self._module), *hooks_in(self._module)
        if key not in self._shared:
            self._shared[key] = compute()
        return self._shared[key]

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
        logits, expected = self._patched(runs, *edits)
        self._require_close(logits, expected, subject)

    def _in_every_layer(self, site: Site) -> list[Site]:
        sites = []
        for layer in range(len(self._layout.blocks)):
            with suppress(Unsupported):
                self._layout.address(moved := in_trial(site)._with(layer=layer))
                sites.append(moved)
        return sites

    def _runs(self, executor: Executor, sites: Sequence[Site]) -> Runs:
        _, runs = next(executor.batches([[self._target, self._donor]], Needs(sites)))
        return runs

    def _from_donor(self, runs: Runs, sites: Sequence[Site], tokens: Sequence[int]) -> list[Edit]:
        return [Edit(site, tokens, runs.read(self._donor, site, tokens)) for site in sites]

    def _patched(
        self, runs: Runs, *patches: Sequence[Edit], kept_edges: KeptEdges | None = None
    ) -> list[Tensor]:
        """The target's logits under each patch, from the edited token on."""
        reached = Readout(FINAL_STATE, range(self._edited[0], len(self._target)))
        request = partial(Request, self._target, [reached], kept_edges=kept_edges)
        return self._logits(runs, list(map(request, patches)))

    def _patterns(self, executor: Executor, heads: Sequence[Site]) -> Tensor:
        readouts = [Readout(head, self._edited) for head in heads]
        (patterns,) = self._runs(executor, heads).answer([Request(self._target, readouts)])
        return torch.cat([pattern.float().cpu() for pattern in patterns])

    def _logits(self, runs: Runs, requests: Sequence[Request]) -> list[Tensor]:
        answers = runs.answer(requests)
        return [logits_of(self._probe, states, self._compared_tokens) for (states,) in answers]

    def _require_close(self, logits: Tensor, expected: Tensor, subject: str) -> None:
        LOGITS.require(logits, expected, self._module.dtype, subject)


def _marked(prompt: Prompt) -> Prompt:
    sources = cycle([(_OTHER_SOURCE,), (_SOURCE,)])
    return tuple(EditedToken(token, (), next(sources)) for token in prompt)
