"""The laws, for flows between tokens."""

from contextlib import contextmanager
from functools import cache, partial
from itertools import product
from typing import NamedTuple

import pytest
import torch
from drawing import FAMILIES, PLAIN_VALUES, POSITIONS, cases, examples
from hypothesis import given, note
from subjects import draw_receivers, draw_site, tokens_of
from support.reference import HEADS, LAYERS, Spot, Write
from support.reference_texts import matching
from test_laws import (
    CLEAN,
    CORRUPTED,
    SIDES,
    WITH_GRADIENTS,
    along_paths,
    assert_agree,
    lawfully,
    patched,
    patching,
)
from test_sweep_laws import calling

import gps_metrics as gps

WITH_FLOWS = {"family": [family for family in FAMILIES if family != "bloom"]}


class Drawn(NamedTuple):
    """A flow, as the library has it and as the reference does."""

    layer: int
    head: int
    source: str
    target: str

    @property
    def ours(self):
        return gps.Flow(gps.Head(self.layer, self.head), self.source, self.target)

    def spot(self, text, kind="flow"):
        keys = [0] * (self.source == "all") + text.indices(self.source)
        return Spot((kind, tuple(keys)), self.layer, (self.head, HEADS))

    def read(self, case, text, other_model=False):
        """With a row for each token."""
        spot, edits = self.spot(text), () if other_model else case.standing(text)
        _, seen = case.reference(other_model).run(tokens_of(text), edits, [spot.point])
        return spot.read(seen[spot[:2]])

    def taken_from(self, case, source, target):
        return self.read(case, source)[matching(target, source, self.target)]

    def write(self, text, new, kind="flow"):
        return Write(self.spot(text, kind), text.indices(self.target), new)


def draw_flows(draw, most=3, n_layers=LAYERS):
    """Of different heads. Each goes forward in every prompt."""
    heads = draw.sample([(n, head) for n in range(n_layers) for head in range(HEADS)], most)
    flows = []
    for layer, head in heads[: draw.randint(1, most)]:
        source = draw.choice(POSITIONS)
        target = draw.choice(["all", "last"] if source == "last" else POSITIONS)
        flows.append(Drawn(layer, head, source, target))
    note(str(flows))
    return flows


@contextmanager
def unless_all_is_blocked(case, flows):
    """A source may be "all", or all that a sliding window holds."""
    try:
        with lawfully(case):
            yield
    except gps.CircuitError as refusal:
        assert "every token that a head can see" in str(refusal)
        assert "gemma" in case.family or any(flow.source == "all" for flow in flows)


# Laws 1, 2 and 7


@examples(40)
@given(cases(**WITH_FLOWS))
def test_a_patch_of_flows_gives_what_the_reference_gives(case):
    draw = case.random("flows")
    flows, into = draw_flows(draw), draw.choice([CLEAN, CORRUPTED])
    beside = [draw_site(case.family, draw)] * (draw.random() < 0.4)
    options = {"at": "name", "into": SIDES[into], "unit": "raw", "metric": case.metric}
    with lawfully(case):
        found = case.call(gps.patch, case.pairs, [x.ours for x in [*flows, *beside]], **options)
        expected = []
        for item, both in enumerate(case.texts):
            target, source = both[into], both[1 - into]
            values = [flow.taken_from(case, source, target) for flow in flows]
            writes = [x.write(target, lambda _, v=v: v) for x, v in zip(flows, values, strict=True)]
            writes += [patching(case, item, into, site, "name") for site in beside]
            expected.append(case.score(item, into, writes))
        assert_agree(case, patched(found), expected)


@examples(50)
@given(cases(**WITH_FLOWS))
def test_an_ablation_of_flows_gives_what_the_reference_gives(case):
    draw = case.random("ablated flows")
    flows = draw_flows(draw)
    note(to := draw.choice(["blocked", "blocked", "zero", "mean", "resample", torch.sin]))

    def write(flow, clean, corrupted):
        if to == "blocked":
            return flow.write(clean, torch.ones_like, "blocked")
        if to in ("zero", torch.sin):
            return flow.write(clean, torch.zeros_like if to == "zero" else to)
        texts = [text for both in case.texts for text in both] if to == "mean" else [corrupted]
        values = sum(flow.taken_from(case, text, clean) for text in texts) / len(texts)
        return flow.write(clean, lambda _: values)

    with unless_all_is_blocked(case, flows):
        ours = [flow.ours for flow in flows]
        found = case.call(gps.ablate, case.pairs, ours, to=to, metric=case.metric)
        writes = [[write(flow, *both) for flow in flows] for both in case.texts]
        assert_agree(case, patched(found), [case.score(n, CLEAN, w) for n, w in enumerate(writes)])


@examples(15)
@given(cases(**WITH_FLOWS, variation=["plain", "hook"]))
def test_a_flow_from_another_model_is_that_models(case):
    (flow,) = draw_flows(case.random("other model"), most=1)
    flow = flow._replace(target="last")
    options = {"into": "clean", "unit": "raw", "metric": case.metric, "source": case.other_model}
    with lawfully(case):
        found, expected = case.call(gps.patch, case.pairs, flow.ours, **options), []
        for item, (clean, _) in enumerate(case.texts):
            values = flow.read(case, clean, other_model=True)[-1:]
            expected.append(case.score(item, CLEAN, [flow.write(clean, lambda _, v=values: v)]))
        assert_agree(case, patched(found), expected)


@examples(20)
@given(cases(**WITH_FLOWS))
def test_a_path_from_a_flow_gives_what_the_reference_gives(case):
    draw = case.random("path from a flow")
    (flow,), direct = draw_flows(draw, most=1, n_layers=LAYERS - 1), draw.random() < 0.4
    receiver = draw.choice([None, *draw_receivers(LAYERS - 1, draw)])
    options = {"to": receiver.name if receiver else "output", "direct": direct, "unit": "raw"}
    with lawfully(case):
        found = case.call(gps.path_patch, case.pairs, flow.ours, metric=case.metric, **options)
        expected = []
        for item, (clean, corrupted) in enumerate(case.texts):
            # What its head sends once the flow is patched.
            values, at = flow.taken_from(case, clean, corrupted), corrupted.indices(flow.target)
            writes = [*case.standing(corrupted), flow.write(corrupted, lambda _, v=values: v)]
            _, seen = case.reference().run(tokens_of(corrupted), writes)
            heads = seen["heads", flow.layer][at]
            sent = Write(Spot("heads", flow.layer), at, lambda _, heads=heads: heads)
            writes = along_paths(case, corrupted, sent, receiver, direct)
            expected.append(case.score(item, CORRUPTED, writes))
        assert_agree(case, patched(found), expected)


@examples(15)
@given(cases(**WITH_FLOWS | WITH_GRADIENTS, metric_name=["logit difference", "longer answers"]))
def test_a_flows_estimate_is_the_references_slope(case):
    flows = draw_flows(case.random("estimated flows"))

    def slope(flow, item):
        (clean, corrupted), step = case.texts[item], torch.zeros((), requires_grad=True)
        values = flow.taken_from(case, clean, corrupted)
        toward = flow.write(corrupted, lambda old: old + step * (values - old))
        return torch.autograd.grad(case.score(item, CORRUPTED, [toward]), step)[0]

    with lawfully(case):
        ours = [flow.ours for flow in flows]
        found = case.call(gps.attribute, case.pairs, ours, unit="raw", metric=case.metric)
        for flow in flows:
            slopes = [slope(flow, item) for item in range(len(case.pairs))]
            assert_agree(case, found[flow.ours].by_item.values(), slopes)


# Law 5


@examples(20)
@given(cases(**WITH_FLOWS))
def test_a_row_of_a_sweep_of_flows_is_its_flow_alone(case):
    draw = case.random("swept flows")
    flows = [x._replace(head=n).ours for x in draw_flows(draw, most=2) for n in (3, 0, 2)]
    sweep, alone, options = draw.choice(
        [
            (gps.sweep, gps.patch, {"unit": "raw"}),
            (gps.sweep_paths, gps.path_patch, {"unit": "raw"}),
            (gps.sweep_ablations, gps.ablate, {"to": "blocked"}),
            (gps.sweep_ablations, gps.ablate, {"to": "mean"}),
        ]
    )
    options |= {"metric": case.metric}
    with unless_all_is_blocked(case, flows):
        swept = case.call(sweep, case.pairs, flows, **options)
        for flow in draw.sample(flows, 3):
            assert_agree(case, patched(swept[flow]), patched(calling(alone)(case, flow, options)))


# Law 12, of a model that nothing changes between its attention function and its heads.

STRETCHES = ["[start]", "[name]", "[after name]", "[last]"]


@examples(15)
@given(cases(**WITH_FLOWS, variation=["plain"], dtype=["float32"]))
def test_a_heads_flows_add_up_to_it(case):
    draw = case.random("sum")
    head = gps.Head(draw.randrange(LAYERS), draw.randrange(HEADS))
    everything, *flows = (gps.Flow(head, source) for source in ["all", *STRETCHES])
    with lawfully(case):
        seen = case.call(gps.activations, case.pairs[:1], [head, everything, *flows], at="all")
    torch.testing.assert_close(sum(seen[flow] for flow in flows), seen[head], atol=2e-4, rtol=1e-3)
    torch.testing.assert_close(seen[everything], seen[head], atol=2e-4, rtol=1e-3)


@examples(15)
@given(cases(**WITH_FLOWS, variation=["plain"], dtype=["float32"]))
def test_blocking_all_but_one_leaves_its_value_and_blocking_all_is_refused(case):
    draw, pairs = case.random("blocked"), case.pairs[:1]
    head, tokens = (
        gps.Head(draw.randrange(LAYERS), draw.randrange(HEADS)),
        tokens_of(pairs[0].clean),
    )
    earlier = [gps.Flow(head, source) for source in ["[start]", *range(len(tokens) - 2)]]
    value = case.reference().run(tokens)[1]["v", head.layer][-1].chunk(HEADS)[head.head]
    ablate = partial(case.call, gps.ablate, pairs, at="last", metric=case.metric)
    with lawfully(case):
        assert_agree(case, patched(ablate(earlier, to="blocked")), patched(ablate(head, to=value)))
        with pytest.raises(gps.CircuitError, match="every token that a head can see"):
            ablate([*earlier, gps.Flow(head, "last")], to="blocked")


# Routes


def stretches_of(text):
    """The token indices of each, with the BOS."""
    named, (last,) = text.indices("all of name"), text.indices("last")
    between, end = range(named[-1] + 1, last), [last] * (last not in named)
    return dict(zip(STRETCHES, map(tuple, [range(named[0]), named, between, end]), strict=True))


EVERY_FLOW = list(product(range(LAYERS), range(HEADS), STRETCHES, STRETCHES))


def route_of(flows):
    return gps.Circuit(gps.Flow(gps.Head(n, head), *way) for n, head, *way in flows)


@examples(25)
@given(cases(**WITH_FLOWS))
def test_a_route_gives_what_the_reference_gives_with_each_other_flow_ablated(case):
    draw = case.random("route")
    share, to = draw.choice([0.05, 0.5, 0.9]), draw.choice(["zero", "resample", "mean"])
    kept = {EVERY_FLOW[0], *(flow for flow in EVERY_FLOW if draw.random() < share)}

    @cache
    def flows_in(text):
        points = [("flow", keys) for keys in stretches_of(text).values()]
        _, seen = case.reference().run(tokens_of(text), case.standing(text), points)
        return {
            (name, n): seen[x, n]
            for name, x in zip(STRETCHES, points, strict=True)
            for n in range(LAYERS)
        }

    def writes(clean, corrupted):
        texts = [text for both in case.texts for text in both] if to == "mean" else [corrupted]
        stretches = stretches_of(clean)
        for layer, head, source, target in (flow for flow in EVERY_FLOW if flow not in kept):
            spot = Spot(("flow", stretches[source]), layer, (head, HEADS))
            at = [index for index in stretches[target] if index]
            values = 0
            for text in texts:
                aligned = spot.read(flows_in(text)[source, layer])[matching(clean, text, "all")]
                values = values + aligned[[index - 1 for index in at]] / len(texts)
            # An empty stretch is one point with any other, so its values are added.
            if stretches[source]:
                yield Write(spot, at, lambda _, v=values: v * (to != "zero"))
            else:
                yield Write(spot, at, lambda old, v=values: old + v * (to != "zero"))

    with lawfully(case):
        found = case.call(gps.ablate, case.pairs, keep=route_of(kept), to=to, metric=case.metric)
        expected = [case.score(n, CLEAN, list(writes(*x))) for n, x in enumerate(case.texts)]
        assert_agree(case, patched(found), expected)


@examples(15)
@given(cases(**WITH_FLOWS))
def test_a_route_of_everything_changes_nothing(case):
    draw = case.random("every flow")
    heads = [gps.Flow(head, "all") for head in case.model.heads]
    route, to = draw.choice([route_of(EVERY_FLOW), gps.Circuit(heads)]), draw.choice(PLAIN_VALUES)
    with lawfully(case):
        changes = case.call(gps.ablate, case.pairs, keep=route, to=to, metric=case.metric).by_item
        assert_agree(case, changes.values(), [0] * len(changes))
