"""The laws, for the sites inside a head: its query, key, value and pattern."""

from contextlib import contextmanager
from typing import NamedTuple

import torch
from drawing import PLAIN_VALUES, POSITIONS, VALUES, cases, examples
from hypothesis import given, note
from subjects import draw_receivers, draw_site, head_input, tokens_of
from support.reference import HEAD_INPUTS, HEADS, LAYERS, Spot, Write
from support.reference_texts import matching
from test_flow_laws import WITH_FLOWS, Drawn
from test_laws import (
    CLEAN,
    CORRUPTED,
    SIDES,
    WITH_GRADIENTS,
    along_paths,
    assert_agree,
    from_source,
    lawfully,
    patched,
    patching,
)
from test_sweep_laws import calling

import gps_metrics as gps

WITH_SITES = WITH_FLOWS | {"engine": ["fast", "fast", "general"]}
POINTS = (*HEAD_INPUTS, "pattern", "pattern")


class InHead(NamedTuple):
    """A site at a position, as the library has it and as the reference does."""

    layer: int
    head: int
    point: str
    position: str

    @property
    def site(self):
        return head_input(self.layer, self.head, self.point)

    @property
    def ours(self):
        return self.site.ours.at(self.position)

    def is_tied(self, case):
        """Of these families, only GPT-2 does not rotate its queries and keys."""
        return self.point == "pattern" or (self.point != "v" and case.family != "gpt2")

    def moves(self, target, sources):
        own = target.indices(self.position)
        return any(matching(target, source, self.position) != own for source in sources)

    def toward(self, case, target, sources, step=1):
        """A write that goes that part of the way to the mean over the sources."""
        rows = [case.taken_from(x, target, self.site, self.position) for x in sources]

        def new(old):  # a pattern has as many weights as its pass has tokens
            fitted = [torch.nn.functional.pad(x, (0, old.shape[1] - x.shape[1])) for x in rows]
            return old + step * (sum(fitted) / len(fitted) - old)

        return self.write(target, new)

    def write(self, text, new):
        return Write(self.site.spot, text.indices(self.position), new)


def draw_inside(draw, most=3, n_layers=LAYERS):
    """Often of one head, whose sites act on each other."""
    heads = [(draw.randrange(n_layers), draw.randrange(HEADS)) for _ in range(2)]
    drawn = {(*draw.choice(heads), draw.choice(POINTS)): 0 for _ in range(draw.randint(1, most))}
    sites = [InHead(*each, draw.choice([*POSITIONS, "name"])) for each in drawn]
    note(str(sites))
    return sites


@contextmanager
def unless_moved(case, sites, sources_of_targets):
    """A site that is tied to its token's index is refused if, and only if, it would move."""
    targets = list(sources_of_targets)
    must_refuse = any(x.is_tied(case) and x.moves(*each) for x in sites for each in targets)
    try:
        with lawfully(case):
            yield
            assert not must_refuse
    except gps.CircuitError as refusal:
        assert "is at other token indices" in str(refusal)
        assert must_refuse


def between_prompts(case, into):
    return [(both[into], [both[1 - into]]) for both in case.texts]


# Laws 1, 2 and 7


@examples(70)
@given(cases(**WITH_SITES))
def test_a_patch_inside_heads_gives_what_the_reference_gives(case):
    draw = case.random("inside")
    sites, into = draw_inside(draw), draw.choice([CLEAN, CORRUPTED])
    beside = [draw_site(case.family, draw)] * (draw.random() < 0.4)
    flows = [Drawn(*sites[0][:2], "name", "last")] * (draw.random() < 0.3)
    options = {"at": "name", "into": SIDES[into], "unit": "raw", "metric": case.metric}
    with unless_moved(case, sites, prompts := between_prompts(case, into)):
        ours = [each.ours for each in [*sites, *beside, *flows]]
        found, expected = case.call(gps.patch, case.pairs, ours, **options), []
        for item, (target, sources) in enumerate(prompts):
            writes = [site.toward(case, target, sources) for site in sites]
            writes += [patching(case, item, into, site, "name") for site in beside]
            for flow in flows:
                values = flow.taken_from(case, *sources, target)
                writes.append(flow.write(target, lambda _, values=values: values))
            expected.append(case.score(item, into, writes))
        assert_agree(case, patched(found), expected)


@examples(50)
@given(cases(**WITH_SITES))
def test_an_ablation_inside_heads_gives_what_the_reference_gives(case):
    draw = case.random("ablated inside")
    sites = draw_inside(draw)
    note(to := draw.choice(PLAIN_VALUES))
    everyone = [text for both in case.texts for text in both]
    prompts = [(a, {"zero": [], "mean": everyone, "resample": [b]}[to]) for a, b in case.texts]
    with unless_moved(case, sites, prompts):
        ours = [site.ours for site in sites]
        found = case.call(gps.ablate, case.pairs, ours, to=to, metric=case.metric)
        writes = [
            [x.toward(case, a, of) if of else x.write(a, torch.zeros_like) for x in sites]
            for a, of in prompts
        ]
        assert_agree(case, patched(found), [case.score(n, CLEAN, w) for n, w in enumerate(writes)])


@examples(30)
@given(cases(**WITH_SITES))
def test_a_heads_input_takes_every_source_of_values_that_carries_no_index(case):
    draw = case.random("sources")
    (drawn,) = draw_inside(draw, most=1)
    drawn = drawn._replace(point=draw.choice(HEAD_INPUTS))
    # The draw learns its noise through `with_edits`, which takes no such site.
    kinds = ["function"] if drawn.is_tied(case) else [x for x in VALUES if x != "noise"]
    note(kind := draw.choice([*kinds, "another model"]))
    sites, at, items = [drawn.site], drawn.position, range(len(case.pairs))
    with lawfully(case):
        if kind == "another model":
            options = {"into": "clean", "unit": "raw", "source": case.other_model}
            found = case.call(gps.patch, case.pairs, drawn.ours, metric=case.metric, **options)
            writes = [from_source(case, item, CLEAN, sites, at, True) for item in items]
        else:
            options, writes = case.values(kind, sites, at)
            found = case.call(gps.ablate, case.pairs, drawn.ours, metric=case.metric, **options)
        assert_agree(case, patched(found), [case.score(n, CLEAN, writes[n]) for n in items])


@examples(35)
@given(cases(**WITH_SITES))
def test_a_path_from_inside_a_head_gives_what_the_reference_gives(case):
    draw = case.random("path from inside")
    (site,), direct = draw_inside(draw, most=1, n_layers=LAYERS - 1), draw.random() < 0.4
    receiver = draw.choice([None, *draw_receivers(LAYERS - 1, draw)])
    options = {"to": receiver.name if receiver else "output", "direct": direct, "unit": "raw"}

    def writes(target, sources):
        def of_pass(tokens):
            edits = [*case.standing(target), site.toward(case, target, sources)]
            heads = case.reference().run(tokens, edits)[1]["heads", site.layer]
            sent = Write(Spot("heads", site.layer), slice(None), lambda _: heads)
            return along_paths(case, target, sent, receiver, direct)(tokens)

        return of_pass

    with unless_moved(case, [site], prompts := between_prompts(case, CORRUPTED)):
        found = case.call(gps.path_patch, case.pairs, site.ours, metric=case.metric, **options)
        expected = [case.score(n, CORRUPTED, writes(*each)) for n, each in enumerate(prompts)]
        assert_agree(case, patched(found), expected)


@examples(30)
@given(cases(**WITH_SITES | WITH_GRADIENTS, metric_name=["logit difference", "longer answers"]))
def test_an_estimate_inside_a_head_is_the_references_slope(case):
    sites, prompts = draw_inside(case.random("estimated")), between_prompts(case, CORRUPTED)

    def slope(site, item):
        step = torch.zeros((), requires_grad=True)
        score = case.score(item, CORRUPTED, [site.toward(case, *prompts[item], step)])
        return torch.autograd.grad(score, step)[0]

    with unless_moved(case, sites, prompts):
        ours = [site.ours for site in sites]
        found = case.call(gps.attribute, case.pairs, ours, unit="raw", metric=case.metric)
        for site in sites:
            slopes = [slope(site, item) for item in range(len(case.pairs))]
            assert_agree(case, found[site.ours].by_item.values(), slopes)


@examples(20)
@given(cases(**WITH_SITES, dtype=["float32"]))
def test_what_is_read_inside_a_head_is_the_references(case):
    (site,) = draw_inside(case.random("read"), most=1)
    longest = max(len(tokens_of(clean)) for clean, _ in case.texts)
    with lawfully(case):
        seen = case.call(gps.activations, case.pairs, site.site.ours, at="all")[site.site.ours]
        for rows, (clean, _) in zip(seen.unbind(), case.texts, strict=True):
            expected = case.read(clean, site.site)[1:]
            if site.point == "pattern":
                expected = torch.nn.functional.pad(expected, (0, longest - expected.shape[1]))
            torch.testing.assert_close(rows, expected, atol=2e-4, rtol=1e-3)


# Law 5


@examples(25)
@given(cases(**WITH_SITES, lengths=["equal"]))
def test_a_row_of_a_sweep_inside_heads_is_its_site_alone(case):
    draw = case.random("swept inside")
    sites = [x._replace(head=n).ours for x in draw_inside(draw, most=2) for n in (3, 0, 2)]
    sweep, alone, options = draw.choice(
        [
            (gps.sweep, gps.patch, {"unit": "raw"}),
            (gps.sweep_paths, gps.path_patch, {"unit": "raw"}),
            (gps.sweep_ablations, gps.ablate, {"to": "zero"}),
            (gps.sweep_ablations, gps.ablate, {"to": "mean"}),
        ]
    )
    options |= {"metric": case.metric}
    with lawfully(case):
        swept = case.call(sweep, case.pairs, sites, **options)
        for site in draw.sample(sites, 3):
            assert_agree(case, patched(swept[site]), patched(calling(alone)(case, site, options)))
