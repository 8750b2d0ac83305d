"""The laws of docs/architecture.md, on combinations that are drawn in drawing.py."""

import math
import re
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from drawing import FAMILIES, PLAIN_VALUES, POSITIONS, VALUES, VARIATIONS, Case, cases, examples
from hypothesis import given, note
from subjects import EMBED, NODES, draw_receivers, draw_site, draw_sites, head, tokens_of, whole
from support.reference import HEADS, LAYERS, Spot, Write
from support.tiny import WORDS

import gps_metrics as gps

CLEAN, CORRUPTED = 0, 1
SIDES = ("clean", "corrupted")
WITH_EDGES = {
    "family": [family for family in FAMILIES if family != "bloom"],
    "variation": ["plain", "plain", "with_edits", "with_edits", "new weights", "with_weights"],
}
# Edits may name a position, which a list of words or a design's row here does not have.
WITHOUT_EDITS = {"variation": [each for each in VARIATIONS if each != "with_edits"]}
WITH_GRADIENTS = {"engine": ["fast", "general"], "dtype": ["float32"]}


# TransformerLens puts its own attention in place of one with a `forward` of the user's, which its
# trial then shows, and it cannot run a layer whose batch matters. It must do everything else.
BEYOND_TRANSFORMER_LENS = {
    "spread": "TransformerLens cannot do this, since its logits are off by",
    "quantised": "TransformerLens cannot do this, since .* is quantised",
}


def causes_to_refuse(case):
    """Patterns for the refusals that this combination may meet."""
    if case.engine == "transformer_lens" and case.variation in BEYOND_TRANSFORMER_LENS:
        yield BEYOND_TRANSFORMER_LENS[case.variation]
    if case.lengths == "unequal":
        yield "site_means at='all' needs equally many tokens"
    if case.variation == "quantised":
        yield "its gradient cannot be checked"
    if case.metric_name == "surprisal":  # nothing at the last token can change its surprisal
        yield "no site is before|all come too late"


@contextmanager
def lawfully(case):
    """Run a case, and let pass only the refusals that it gives a cause for."""
    try:
        with case.running():
            yield
    except gps.CircuitError as refusal:
        if not any(re.search(cause, str(refusal)) for cause in causes_to_refuse(case)):
            raise


def patched(measured):
    return [scores.patched for scores in measured.scores.values()]


def assert_agree(case, found, expected, slack=1):
    expected = list(map(float, expected))
    assert list(found) == pytest.approx(expected, abs=slack * case.tolerance, rel=slack * 1e-3)


def patching(case, item, into, site, position):
    target, source = case.texts[item][into], case.texts[item][1 - into]
    values = case.taken_from(source, target, site, position)
    return Write(site.spot, target.indices(position), lambda _: values)


def from_source(case, item, into, sites, position, other_model):
    """A patch's writes, as a function of the tokens. Between models, "all" is every one of them."""
    if not other_model:
        return lambda _: [patching(case, item, into, site, position) for site in sites]

    def writes(tokens):
        _, seen = case.reference(other=True).run(tokens)
        at = slice(None) if position == "all" else case.texts[item][into].indices(position)
        values = {site: site.spot.read(seen[site.spot[:2]])[at] for site in sites}
        return [Write(site.spot, at, lambda _, new=new: new) for site, new in values.items()]

    return writes


# Laws 1, 2 and 7. The reference takes each item alone and in float32, whatever the grad mode.


@examples(70)
@given(cases())
def test_a_patch_gives_what_the_reference_gives(case):
    draw = case.random("patch")
    sites, position = draw_sites(case.family, draw, 2, raw=True), draw.choice(POSITIONS)
    into, other_model = draw.choice([CLEAN, CORRUPTED]), draw.random() < 0.3
    note(f"{[site.name for site in sites]} at {position} into {SIDES[into]}, {other_model=}")
    options = {"at": position, "into": SIDES[into], "unit": "raw", "metric": case.metric}
    options |= {"source": case.other_model} if other_model else {}
    with lawfully(case):
        found = case.call(gps.patch, case.pairs, [site.ours for site in sites], **options)
        items = range(len(case.pairs))
        writes = [from_source(case, item, into, sites, position, other_model) for item in items]
        assert_agree(case, patched(found), [case.score(n, into, w) for n, w in enumerate(writes)])


@pytest.mark.parametrize("family", FAMILIES)
def test_transformer_lens_answers_and_agrees_in_every_variation_that_it_may_not_refuse(family):
    """So the draws of that engine are comparisons, and not a row of lawful refusals."""
    for variation in sorted(set(VARIATIONS) - set(BEYOND_TRANSFORMER_LENS)):
        case = Case(
            family, "float32", "transformer_lens", variation, "logit difference", "unequal", "on", 0
        )
        site = draw_site(family, case.random("site"))
        with case.running():
            found = case.call(gps.patch, case.pairs, site.ours, at="all", unit="raw")
            items = range(len(case.pairs))
            writes = [[patching(case, item, CORRUPTED, site, "all")] for item in items]
            expected = [case.score(item, CORRUPTED, writes[item]) for item in items]
        assert_agree(case, patched(found), expected)
        assert "reference" in case.model.executors


def along_paths(case, text, sent, receiver, direct):
    """The writes of a path patch, as a function of the tokens. No receiver is the output."""
    is_in_an_mlp = sent.spot.point in ("mlp_in", "hidden")
    points = [(point, n) for point in ["heads", *["mlp"] * direct] for n in range(LAYERS)]
    held = [point for point in points if not (is_in_an_mlp and point == ("mlp", sent.spot.layer))]

    def writes(tokens):
        reference, standing = case.reference(), case.standing(text)
        _, intact = reference.run(tokens, standing)
        sending = [Write(Spot(*at), slice(None), lambda _, at=at: intact[at]) for at in held]
        sending.append(sent)
        if receiver is None:
            return sending
        _, seen = reference.run(tokens, [*standing, *sending])
        arrived = receiver.spot.read(seen[receiver.spot[:2]])[text.indices("all")]
        return [Write(receiver.spot, text.indices("all"), lambda _: arrived)]

    return writes


@examples(35)
@given(cases())
def test_a_path_patch_gives_what_the_reference_gives(case):
    draw = case.random("path patch")
    sender, position = draw_site(case.family, draw), draw.choice(POSITIONS)
    into, direct = draw.choice([CLEAN, CORRUPTED]), draw.random() < 0.4
    has_receivers = case.family != "bloom" and sender.spot.layer < LAYERS - 1
    receiver = draw.choice([None, *draw_receivers(LAYERS - 1, draw)]) if has_receivers else None
    to = receiver.name if receiver else "output"
    note(f"{sender.name} at {position} to {to} into {SIDES[into]}, {direct=}")
    options = {"at": position, "into": SIDES[into], "unit": "raw", "metric": case.metric}
    with lawfully(case):
        found = case.call(gps.path_patch, case.pairs, sender.ours, to=to, direct=direct, **options)
        expected = []
        for item, both in enumerate(case.texts):
            sent = patching(case, item, into, sender, position)
            writes = along_paths(case, both[into], sent, receiver, direct)
            expected.append(case.score(item, into, writes))
        assert_agree(case, patched(found), expected)


@examples(100)
@given(cases())
def test_an_ablation_gives_what_the_reference_gives(case):
    draw = case.random("ablation")
    sites, position = draw_sites(case.family, draw, 2, raw=True), draw.choice(POSITIONS)
    note(f"{[site.name for site in sites]} at {position} to {(kind := draw.choice(VALUES))}")
    with lawfully(case):
        values, writes = case.values(kind, sites, position)
        options = {"at": position, "metric": case.metric, **values}
        found = case.call(gps.ablate, case.pairs, [site.ours for site in sites], **options)
        assert_agree(case, patched(found), [case.score(n, CLEAN, w) for n, w in enumerate(writes)])


@examples(30)
@given(cases(dtype=["float32"]))
def test_activations_are_the_references(case):
    draw = case.random("activations")
    sites, position = draw_sites(case.family, draw, 3, raw=True), draw.choice(POSITIONS)
    side = draw.choice([CLEAN, CORRUPTED])
    with lawfully(case):
        ours = [site.ours for site in sites]
        found = case.call(gps.activations, case.pairs, ours, at=position, on=SIDES[side])
        for site in sites:
            for rows, both in zip(found[site.ours].unbind(), case.texts, strict=True):
                expected = case.read(both[side], site)[both[side].indices(position)]
                torch.testing.assert_close(rows.view_as(expected), expected, atol=2e-4, rtol=1e-3)


@examples(20)
@given(cases(**WITHOUT_EDITS, metric_name=["surprisal"]))
def test_a_word_in_a_window_is_what_the_reference_gives_after_its_context(case):
    draw = case.random("windows")
    words, context = draw.choices(WORDS[3:9], k=draw.randint(2, 12)), draw.randint(3, 8)
    with lawfully(case):
        rows = case.call(gps.surprisal_by_word, [words], context=context)
        expected = []
        for end, row in enumerate(rows, start=1):
            *seen, word = tokens_of(" ".join(words[end - 1 - row.context : end]))
            expected.append(-case.reference().run(seen)[0].log_softmax(1)[-1, word] / math.log(2))
        assert_agree(case, [row.bits for row in rows], expected)


@examples(30)
@given(cases())
def test_a_divergence_is_the_references_in_either_direction(case):
    is_reversed = case.random("divergence").random() < 0.5

    def nats_by_token(text):
        own = case.reference().run(tokens_of(text), case.standing(text))[0]
        other = case.reference(other=True).run(tokens_of(text))[0]
        was, now = (each.log_softmax(1) for each in ((own, other) if is_reversed else (other, own)))
        return (was.exp() * (was - now)).sum(dim=1)[1:]

    def measure(model):
        now, was = (case.other_model, model) if is_reversed else (model, case.other_model)
        return gps.divergence(now, case.pairs, reference=was)

    with lawfully(case):
        found, expected = case.call(measure), [nats_by_token(clean) for clean, _ in case.texts]
        assert_agree(case, found.by_item.values(), [each.mean() for each in expected])
        assert_agree(case, [found.words[0].nats], [torch.cat(expected).max()])


@examples(15)
@given(cases(**WITHOUT_EDITS))
def test_a_contrast_is_the_references_difference_in_any_order_of_the_rows(case):
    rows = [
        {"item": item, "side": side, "clean": text, "answer": pair.answer, "foil": pair.foil}
        for item, pair in enumerate(case.pairs)
        for side, text in zip(SIDES, (pair.clean, pair.corrupted), strict=True)
    ]
    case.random("design").shuffle(rows)
    with lawfully(case):
        design = gps.load_pairs(pd.DataFrame(rows), item="item", factors="side")
        if "KL" in case.metric_name:  # which needs both prompts in one pair
            pairs = design.pairs(side=SIDES)
            found = -case.call(gps.score, pairs, metric=case.metric, on="corrupted")
        else:
            found = case.call(gps.score, design, metric=case.metric).contrast(side=SIDES)
        items = range(len(case.pairs))
        expected = [case.score(item, CLEAN) - case.score(item, CORRUPTED) for item in items]
        assert_agree(case, [found.by_item[str(item)] for item in items], expected)


def draw_path(draw):
    """Edges that make one path from the embedding to the output."""
    end = f"L2H{draw.randrange(HEADS)}"
    into_head = f"L1mlp->{end}{draw.choice('qkv')}"
    return {"embed->L0mlp_in", "L0mlp->L1mlp_in", into_head, f"{end}->output"}


def assert_edges_agree(case, edges, kind):
    note(f"{len(edges)} edges, to {kind}")
    with lawfully(case):
        values, writes = case.values(kind, [EMBED, *NODES], "all")
        options = {"keep": gps.Circuit(edges), "metric": case.metric, **values}
        found = case.call(gps.ablate, case.pairs, **options)
        expected = [case.score(n, CLEAN, own, edges) for n, own in enumerate(writes)]
        assert_agree(case, patched(found), expected)


@examples(35)
@given(cases(**WITH_EDGES))
def test_a_circuit_of_edges_gives_what_the_reference_gives(case):
    draw = case.random("edges")
    share = draw.choice([0.1, 0.5, 0.9])
    edges = draw_path(draw) | {edge for edge in case.reference().edges() if draw.random() < share}
    assert_edges_agree(case, edges, draw.choice(VALUES))


@examples(15)
@given(cases(**WITH_EDGES, dtype=["bfloat16"], metric_name=["logit difference"]))
def test_so_does_one_path_among_zeros_whose_rounding_a_norm_would_scale_up(case):
    assert_edges_agree(case, draw_path(case.random("path")), "zero")


@examples(20)
@given(cases())
def test_a_circuit_of_nodes_gives_what_the_reference_gives(case):
    draw = case.random("nodes")
    ablated, kind = draw.sample(NODES, 5), draw.choice(VALUES)
    kept = gps.Circuit([node.name for node in NODES if node not in ablated])
    note(f"{[node.name for node in ablated]} to {kind}")
    with lawfully(case):
        values, writes = case.values(kind, NODES, "all")
        found = case.call(gps.ablate, case.pairs, keep=kept, metric=case.metric, **values)
        made = [[own[NODES.index(node)] for node in ablated] for own in writes]
        assert_agree(case, patched(found), [case.score(n, CLEAN, w) for n, w in enumerate(made)])


@examples(30)
@given(cases(**WITH_GRADIENTS))
def test_an_estimate_is_the_references_slope_unless_the_metric_is_flat(case):
    draw = case.random("estimate")
    site, position = draw_site(case.family, draw), draw.choice(POSITIONS)
    into, other_model = draw.choice([CLEAN, CORRUPTED]), draw.random() < 0.2
    note(f"{site.name} at {position} into {SIDES[into]}, {other_model=}")
    options = {"at": position, "into": SIDES[into], "unit": "raw", "metric": case.metric}
    options |= {"source": case.other_model} if other_model else {}

    def writes_of(item):
        return from_source(case, item, into, [site], position, other_model)

    def slope(item):
        step = torch.zeros((), requires_grad=True)

        def toward(tokens):
            ((spot, at, new),) = writes_of(item)(tokens)
            return [Write(spot, at, lambda old: old + step * (new(old) - old))]

        return torch.autograd.grad(case.score(item, into, toward), step)[0]

    def differs(item):
        text = case.texts[item][into]
        ((_, at, new),) = writes_of(item)(tokens_of(text))
        return not torch.allclose(new(None), case.read(text, site)[at], atol=1e-5)

    with lawfully(case):
        if "KL" in case.metric_name and into == CLEAN and any(map(differs, range(len(case.pairs)))):
            with pytest.raises(gps.CircuitError, match="gradient"):
                case.call(gps.attribute, case.pairs, [site.ours], **options)
        else:
            (found,) = case.call(gps.attribute, case.pairs, [site.ours], **options).values()
            assert_agree(case, found.by_item.values(), map(slope, range(len(case.pairs))))


@examples(10)
@given(cases(**WITH_GRADIENTS, metric_name=["KL", "a user's KL", "logit difference"]))
def test_a_screened_sweep_has_the_full_sweeps_leader(case):
    sites = [node.ours.at(position) for node in NODES for position in ("name", "last")]
    options = {"into": "clean", "unit": "raw", "metric": case.metric}
    with lawfully(case):
        full, screened = (
            case.call(gps.sweep, case.pairs, sites, top=top, **options) for top in (None, 1)
        )
        assert list(screened) == list(full.top(1))


@examples(10)
@given(
    cases(**WITH_EDGES | WITH_GRADIENTS, metric_name=["logit difference", "KL"], lengths=["equal"])
)
def test_a_search_goes_by_the_values_and_not_by_how_they_are_given_or_the_grad_mode(case):
    size = case.random("search").choice([{"edges": 12}, {"edges": 12}, {"nodes": 3}])
    options = {"metric": case.metric, "steps": 2, **size}
    with lawfully(case):
        means = gps.site_means(case.model, case.pairs, [n.ours for n in [EMBED, *NODES]], at="all")
        try:
            expected = gps.find_circuit(case.model, case.pairs, to="mean", **options)
        except gps.Inconclusive:  # a random model need not tell its items apart
            return
        found = case.call(gps.find_circuit, case.pairs, to=means, **options)
    assert (found, len(found)) == (expected, *size.values())
    senders = {"output", *(edge.source for edge in found.edges)}
    assert [edge for edge in found.edges if edge.ends[1] not in senders] == []


# Law 3


@examples(20)
@given(cases(**WITH_EDGES))
def test_a_sites_own_values_and_a_circuit_of_everything_change_nothing(case):
    draw = case.random("nothing")
    sites, at = [s.ours for s in draw_sites(case.family, draw, 3)], draw.choice(POSITIONS)
    everything = draw.choice([case.reference().edges(), [node.name for node in NODES]])
    with lawfully(case):
        own = case.call(gps.activations, case.pairs, sites, at=at)
        for options in [
            {"sites": sites, "at": at, "to": own},
            {"keep": gps.Circuit(everything), "to": draw.choice(["zero", "mean", "resample"])},
        ]:
            changes = case.call(gps.ablate, case.pairs, metric=case.metric, **options).by_item
            assert_agree(case, changes.values(), [0] * len(changes))


@examples(15)
@given(cases(variation=["plain", "with_edits", "new weights", "with_weights"]))
def test_a_model_with_its_own_weights_put_back_diverges_by_exactly_nothing(case):
    with lawfully(case):
        same = case.model.with_weights(case.model, "L1mlp")
        assert case.call(gps.divergence, case.pairs, reference=same).largest == 0


# Law 4. Not with edits: one with a position may be at other tokens of the source.


@examples(30)
@given(cases(**WITH_EDGES | {"variation": ["plain"]}, metric_name=["logit difference"]))
def test_nothing_of_an_item_is_left_without_edges_or_without_its_last_residual_stream(case):
    draw = case.random("everything")
    to, dead_end = draw.choice(["mean", "resample"]), gps.Circuit(["embed->L0H0q"])
    options = draw.choice([{"keep": dead_end}, {"sites": f"L{LAYERS - 1}resid", "at": "all"}])
    with lawfully(case):
        left = patched(case.call(gps.ablate, case.pairs, to=to, **options))
        sources = [case.score(item, CORRUPTED) for item in range(len(left))]
        assert_agree(case, left, sources if to == "resample" else left[:1] * len(left))


# Law 5


@examples(30)
@given(cases(**WITH_EDGES))
def test_a_node_is_all_its_outgoing_edges(case):
    draw = case.random("node")
    node, kind = draw.choice([EMBED, *NODES]), draw.choice(VALUES)
    others = [edge for edge in case.reference().edges() if not edge.startswith(f"{node.name}->")]
    note(f"{node.name} to {kind}")
    with lawfully(case):
        # The reference is slow to work out what is not needed here.
        is_plain = kind in PLAIN_VALUES
        values = {"to": kind} if is_plain else case.values(kind, [EMBED, *NODES], "all")[0]
        options = {"metric": case.metric, **values}
        as_node = case.call(gps.ablate, case.pairs, node.ours, at="all", **options)
        as_edges = case.call(gps.ablate, case.pairs, keep=gps.Circuit(others), **options)
        assert_agree(case, patched(as_edges), patched(as_node))


@examples(20)
@given(cases())
def test_a_direction_that_spans_a_site_is_the_site(case):
    """For values from prompts or zero. Others are given in the direction's own coordinates."""
    draw = case.random("span")
    site = draw.choice([head(1, 2), whole("resid", 0), whole("mlp", 1), EMBED])
    rows = torch.randn(site.width, site.width, generator=torch.Generator().manual_seed(case.seed))
    options = {"at": draw.choice(POSITIONS), "to": draw.choice(PLAIN_VALUES), "metric": case.metric}
    with lawfully(case):
        spanned = case.call(gps.ablate, case.pairs, gps.Direction(site.ours, rows), **options)
        expected = case.call(gps.ablate, case.pairs, site.ours, **options)
        assert_agree(case, patched(spanned), patched(expected))


@examples(15)
@given(cases(variation=["plain", "new weights"]))
def test_all_heads_from_another_prompt_are_attention(case):
    """Unless the model is changed between the two, or differently in the two prompts."""
    draw = case.random("attention")
    layer = draw.randrange(LAYERS)
    heads, attention = tuple(gps.Head(layer, n) for n in range(HEADS)), gps.AttnOut(layer)
    options = {"at": draw.choice(POSITIONS), "unit": "raw", "metric": case.metric}
    with lawfully(case):
        swept = case.call(gps.sweep, case.pairs, [heads, attention], **options)
        assert_agree(case, patched(swept[heads]), patched(swept[attention]))


# Law 6. Direct effects are in test_looking_laws.py.


@examples(10)
@given(cases(**WITH_GRADIENTS))
def test_parts_add_up(case):
    heads, draw = tuple(gps.Head(1, n) for n in range(HEADS)), case.random("reading")
    reading = {"whole_word": draw.random() < 0.5, "context": draw.choice([None, 3, 4])}
    options = {"at": case.random("parts").choice(POSITIONS), "unit": "raw", "metric": case.metric}
    with lawfully(case):
        words = case.call(gps.surprisal_by_word, case.pairs[:1], **reading)
        sentence = case.call(gps.surprisal, case.pairs[:1], **reading)
        assert sum(word.bits for word in words) == pytest.approx(sentence.value, abs=1e-3)
        estimate = case.call(gps.attribute, case.pairs, [heads], steps=8, **options)[heads]
        effects = case.call(gps.patch, case.pairs, heads, **options).by_item
        assert_agree(case, estimate.by_item.values(), effects.values(), slack=20)
