"""The laws, for looking, generation, learned directions and a circuit's strongest parts."""

import math

import pytest
from drawing import END, GRAD_MODES, POSITIONS, VALUES, VARIATIONS, cases, examples
from hypothesis import given, note
from subjects import EMBED, NODES, draw_site, tokens_of, whole
from support.reference import HEADS, LAYERS, Spot, Write
from support.tiny import suffix_tokenizer
from test_laws import (
    CLEAN,
    CORRUPTED,
    SIDES,
    WITH_GRADIENTS,
    assert_agree,
    lawfully,
    patched,
    patching,
)

import gps_metrics as gps
from gps_metrics.data.results.circuits import SearchRecord

LOGIT_DIFFERENCE = {"metric_name": ["logit difference"]}


@examples(20)
@given(cases(**LOGIT_DIFFERENCE))
def test_top_tokens_are_the_references_likeliest(case):
    draw = case.random("top tokens")
    side, at = draw.choice([CLEAN, CORRUPTED]), draw.choice(["last", "name"])
    layer = draw.choice([None, *range(LAYERS)])

    def log_probs_after(text):
        tokens, standing = tokens_of(text), case.standing(text)
        logits, seen = case.reference().run(tokens, standing)
        if layer is not None:
            lens = Write(Spot("resid", LAYERS - 1), slice(None), lambda _: seen["resid", layer])
            logits, _ = case.reference().run(tokens, [lens])
        return logits[text.indices(at)[-1]].log_softmax(0)

    def spelt(token):
        return suffix_tokenizer().decode([*tokens_of("w1"), token]).removeprefix("<s> w1")

    with lawfully(case):
        found = case.call(gps.top_tokens, case.pairs, at=at, on=SIDES[side], count=3, layer=layer)
        for top, both in zip(found, case.texts, strict=True):
            expected = log_probs_after(both[side])
            assert_agree(case, map(math.log, top.probabilities), expected.topk(3).values)
            # Rounding may swap two that nearly tie, and the tokenizer's spare numbers all spell "".
            for text, probability in zip(top, top.probabilities, strict=True):
                alike = [float(x) for token, x in enumerate(expected) if spelt(token) == text]
                assert pytest.approx(math.log(probability), abs=case.tolerance) in alike


@examples(20)
@given(cases(**LOGIT_DIFFERENCE, variation=[each for each in VARIATIONS if each != "spread"]))
def test_an_attention_pattern_is_the_references(case):
    """The `forward` that "spread" puts in returns no weights, and is refused."""
    draw = case.random("pattern")
    side, layer, head = (draw.randrange(count) for count in (len(SIDES), LAYERS, HEADS))
    text = case.texts[0][side]
    with lawfully(case):
        found = case.call(
            gps.attention_pattern, case.pairs[0], gps.Head(layer, head), on=SIDES[side]
        )
        expected = case.reference().patterns(tokens_of(text), case.standing(text))[layer, head]
        assert_agree(case, found.weights.flatten(), expected.flatten())


@examples(25)
@given(cases(**LOGIT_DIFFERENCE, variation=[each for each in VARIATIONS if each != "spread"]))
def test_a_sweep_of_attention_is_the_references_patterns(case):
    draw = case.random("attention")
    side, distance = draw.choice([CLEAN, CORRUPTED]), draw.randrange(2)
    heads = draw.sample(case.model.heads, draw.randint(1, LAYERS * HEADS))
    is_counted = draw.random() < 0.5
    query = draw.choice(["all", "last"] if is_counted else POSITIONS)
    key = f"query-{distance}" if is_counted else draw.choice(POSITIONS)
    note(f"{heads} from {query} to {key}")

    def shares(text):
        weights = case.reference().patterns(tokens_of(text), case.standing(text))
        queries = list(text.indices(query))
        if not is_counted:
            return [weights[h.layer, h.head][queries][:, text.indices(key)].sum(1) for h in heads]
        queries = [token for token in queries if token > distance]  # token 0 is the BOS
        keys = [token - distance for token in queries]
        return [weights[h.layer, h.head][queries, keys] for h in heads]

    with lawfully(case):
        options = {"query": query, "key": key, "on": SIDES[side]}
        found = case.call(gps.sweep_attention, case.pairs, heads, **options)
        expected = [shares(both[side]) for both in case.texts]
        for row, head in enumerate(heads):
            assert_agree(case, found[head].by_item.values(), [x[row].mean() for x in expected])


@examples(25)
@given(cases())
def test_a_lens_is_a_layers_output_in_place_of_the_last_layers(case):
    draw = case.random("lens")
    side, layer = draw.choice([CLEAN, CORRUPTED]), draw.randrange(LAYERS)
    reads_one_state = case.metric_name in ("logit difference", "prob_diff")
    at = draw.choice(["last", "name"]) if reads_one_state else "last"

    def through_lens(text):
        def writes(tokens):
            output = case.reference().run(tokens, case.standing(text))[1]["resid", layer]
            rows = output if at == "last" else output[text.indices(at)]
            return [Write(Spot("resid", LAYERS - 1), slice(None), lambda _: rows)]

        return writes

    with lawfully(case):
        lens = case.call(gps.logit_lens, case.pairs, at=at, on=SIDES[side], metric=case.metric)
        texts = enumerate(both[side] for both in case.texts)
        expected = [case.score(item, side, through_lens(text)) for item, text in texts]
        assert_agree(case, lens[gps.ResidPost(layer)].by_item.values(), expected)


@examples(30)
@given(cases(**LOGIT_DIFFERENCE, variation=["plain", "with_edits", "new weights", "with_weights"]))
def test_direct_effects_are_the_references_and_add_up(case):
    """Law 6. An edit of attention's output parts it from its heads, and is refused.

    So is one of the stream that is not linear, and the reference does not follow one that is.
    """
    draw = case.random("direct")
    side, site = draw.choice([CLEAN, CORRUPTED]), draw_site(case.family, draw)
    sites = [EMBED, *draw.sample(NODES, 3), *[site] * (site.spot.point != "mlp_in")]
    note(f"{[each.name for each in sites]}")
    with lawfully(case):
        try:
            every = case.call(gps.direct_effects, case.pairs, on=SIDES[side])
        except gps.CircuitError as refusal:
            edited = [write.spot.point for write in case.standing(case.texts[0][0])]
            if "attn" in edited and "not a plain norm or projection" in str(refusal):
                return
            if "resid" in edited and "output is not linear" in str(refusal):
                return
            raise
        texts = [both[side] for both in case.texts]
        runs = [case.reference().run(tokens_of(text), case.standing(text)) for text in texts]
        answer, foil = tokens_of("w1 w2")[1:]
        uncapped = [case.reference().uncapped(logits[-1]) for logits, _ in runs]
        in_all = sum(every.values()) + every.biases + every.rest
        assert_agree(case, in_all.by_item.values(), [x[answer] - x[foil] for x in uncapped])

        edits_an_mlp = any(write.spot.point == "mlp" for write in case.standing(texts[0]))
        sites = [each for each in sites if not (edits_an_mlp and each.spot.point == "hidden")]
        edited = [each.spot.layer for each in case.standing(texts[0]) if each.spot.point == "resid"]
        sites = [each for each in sites if each.spot.layer > max(edited, default=-1)]
        sites.append(whole("resid", LAYERS - 1))
        found = case.call(gps.direct_effects, case.pairs, [x.ours for x in sites], on=SIDES[side])
        for each in sites:
            written = [case.reference().direct_logits(seen, each.spot) for _, seen in runs]
            expected = [logits[answer] - logits[foil] for logits in written]
            assert_agree(case, found[each.ours].by_item.values(), expected)


@examples(30)
@given(cases(**LOGIT_DIFFERENCE, dtype=["float32"]))
def test_a_continuation_is_what_a_plain_pass_for_each_token_gives(case):
    side = case.random("generation").choice([CLEAN, CORRUPTED])

    def by_hand(text):
        tokens = tokens_of(text)
        for _ in range(5):
            token = int(case.reference().run(tokens, case.standing(text))[0][-1].argmax())
            if token == END:
                break
            tokens.append(token)
        return suffix_tokenizer().decode(tokens).removeprefix(f"<s> {text}")

    with lawfully(case):
        found = case.call(gps.generate, case.pairs, max_tokens=5, on=SIDES[side])
        assert found == [by_hand(both[side]) for both in case.texts]


@examples(20)
@given(cases(**LOGIT_DIFFERENCE, dtype=["float32"]))
def test_a_mean_direction_and_its_interchange_accuracy_are_the_references(case):
    draw = case.random("direction")
    site, at = whole(draw.choice(["resid", "mlp"]), draw.randrange(2)), draw.choice(POSITIONS)
    into = draw.choice([CLEAN, CORRUPTED])

    def mean_of(side):
        texts = [both[side] for both in case.texts]
        return sum(case.read(text, site)[text.indices(at)].mean(0) for text in texts) / len(texts)

    with lawfully(case):
        found = case.call(gps.find_direction, case.pairs, site.ours, at=at, method="mean")
        difference = mean_of(CLEAN) - mean_of(CORRUPTED)
        assert_agree(case, found.vectors[0], difference)

        options = {"at": at, "into": SIDES[into], "metric": gps.interchange_accuracy}
        try:
            accuracy = case.call(gps.patch, case.pairs, found, **options)
        except gps.Inconclusive:  # a random model may give the source's answer anyway
            return
        along = site._replace(spot=site.spot._replace(vector=tuple(difference.tolist())))
        items = range(len(case.pairs))
        scores = [case.score(n, into, [patching(case, n, into, along, at)]) for n in items]
        assert list(accuracy.by_item.values()) == [(x > 0) == (into == CORRUPTED) for x in scores]


@examples(8)
@given(cases(**WITH_GRADIENTS, metric_name=["logit difference", "longer answers"]))
def test_das_depends_on_neither_the_engine_nor_the_grad_mode(case):
    options = {"at": case.random("das").choice(POSITIONS), "steps": 3, "rank": 2}
    with lawfully(case):
        found = case.call(gps.find_direction, case.pairs, "L0resid", **options)
        with GRAD_MODES["on"]():
            other = case.model.with_engine("general" if case.engine == "fast" else "fast")
            expected = gps.find_direction(other, case.pairs, "L0resid", **options)
        assert found.angle_to(expected) == pytest.approx(0, abs=1)


@examples(15)
@given(cases())
def test_each_size_of_a_circuit_is_the_references_with_all_weaker_nodes_ablated(case):
    draw = case.random("sizes")
    ranked, kind = draw.sample(NODES, len(NODES) - 2), draw.choice(VALUES)
    sizes = draw.sample(range(1, len(ranked) + 1), 2)
    weights = {node.name: draw.choice([-1, 1]) / n for n, node in enumerate(ranked, start=1)}
    circuit = gps.Circuit(weights)
    circuit._search = SearchRecord(weights=weights)
    note(f"{sizes} of {list(weights)} to {kind}")
    with lawfully(case):
        values, writes = case.values(kind, NODES, "all")
        try:
            options = {"sizes": sizes, "metric": case.metric, **values}
            curve = case.call(gps.sweep_sizes, case.pairs, circuit, **options)
        except gps.Inconclusive:  # a random model may have no gap to take a share of
            return
        for size in sizes:
            outside = [n for n, node in enumerate(NODES) if node not in ranked[:size]]
            made = [[own[n] for n in outside] for own in writes]
            expected = [case.score(item, CLEAN, each) for item, each in enumerate(made)]
            assert_agree(case, patched(curve[size]), expected)
