"""Laws 9 to 11: how a thing is said changes no number."""

import copy
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
from drawing import POSITIONS, cases, examples
from hypothesis import given, note
from subjects import EMBED, NODES, _sae_with, draw_site, models, seeded, whole
from support.reference import HEADS, LAYERS
from support.tiny import suffix_tokenizer
from test_laws import SIDES, WITH_GRADIENTS, assert_agree, lawfully, patched

import gps_metrics as gps

PLAIN = {"variation": ["plain"]}
OF_ANSWERS = {"metric_name": ["logit difference", "longer answers", "prob_diff", "whole words"]}
LOGIT_DIFFERENCE = {"metric_name": ["logit difference"]}
# A template with a BOS of its own, and one without.
TEMPLATES = ["<s> w20 {{ messages[-1].content }} w21", "w20 {{ messages[-1].content }} w21"]


def values(measured):
    return list(measured.by_item.values())


# Law 9

SPACINGS = {
    "after the answer": lambda p: replace(p, answer=p.answer + " "),
    "twice before the foil": lambda p: replace(p, foil=" " + p.foil),
    "after one prompt too": lambda p: replace(p, corrupted=p.corrupted + " "),
    "after both prompts too": lambda p: replace(
        p, clean=p.clean + " ", corrupted=p.corrupted + " "
    ),
    "after the prompts alone": lambda p: replace(
        p, clean=p.clean + " ", corrupted=p.corrupted + " ", answer=p.answer[1:], foil=p.foil[1:]
    ),
}


@examples(25)
@given(cases(**OF_ANSWERS))
def test_it_does_not_matter_where_a_space_sits(case):
    draw = case.random("spaces")
    site, spacing = draw_site(case.family, draw).ours, draw.choice(list(SPACINGS))
    note(f"a space {spacing}")
    options = {"at": draw.choice(POSITIONS), "unit": "raw", "metric": case.metric}
    with lawfully(case):
        spaced = list(map(SPACINGS[spacing], case.pairs))
        found, expected = (case.call(gps.patch, x, site, **options) for x in (spaced, case.pairs))
        assert (found.scores, found.interval) == (expected.scores, expected.interval)
        assert found.method == expected.method + ", with stray spaces mended"


@examples(15)
@given(cases(**PLAIN, **LOGIT_DIFFERENCE))
def test_a_chat_is_the_same_however_it_was_copied(case):
    draw, tokenizer = case.random("chat"), copy.deepcopy(suffix_tokenizer())
    tokenizer.chat_template = draw.choice(TEMPLATES)
    model = gps.load_model(case.model.module, tokenizer, engine=case.engine)
    named = [pair.with_names("one", "other") for pair in case.pairs]
    with lawfully(case):
        chats = gps.in_chat(model, named)
        expected = gps.logit_diff(model, chats)
        replaced = [replace(chat, clean=f"{chat.clean}") for chat in chats]
        for copies in (replaced, copy.deepcopy(chats)):
            found = gps.logit_diff(model, copies)
            assert (found.by_item, found.method) == (expected.by_item, expected.method)
        formatted = [gps.Pair(f"{each.clean}", None, each.answer, each.foil) for each in chats]
        assert gps.logit_diff(model, formatted).by_item == expected.by_item


@examples(15)
@given(cases(**PLAIN))
def test_a_bos_is_the_same_whether_it_was_added_or_written(case):
    draw = case.random("bos")
    steered, ablated = (draw_site(case.family, draw) for _ in range(2))
    vector, at = seeded(case.seed, steered.width), draw.choice([None, "all"])
    model = case.model.with_edits({steered.ours.at(at): lambda x: x + vector})
    plain = [replace(pair, positions={}) for pair in case.pairs]
    written = [replace(p, clean=f"<s> {p.clean}", corrupted=f"<s> {p.corrupted}") for p in plain]
    to = draw.choice(["zero", "mean", "resample", gps.Noise(0.3)])
    with lawfully(case):
        found, expected = (
            gps.ablate(model, pairs, ablated.ours, at="all", to=to, metric=case.metric)
            for pairs in (written, plain)
        )
        assert_agree(case, patched(found), patched(expected))


def seeded_results(model, pairs, number):
    """Of everything that takes a seed, and of sites and positions, given by `number(n)`."""
    seed, head = number(3), gps.Head(number(1), number(2))
    circuit = gps.Circuit([head, "L0mlp"])
    direction = gps.find_direction(model, pairs, head, at="last", steps=number(2), seed=seed)
    random_model = model.with_random_weights(seed)
    return [
        gps.generate(model, pairs, max_tokens=number(3), temperature=1, seed=seed),
        gps.random_heads(model.heads, [head], seed=seed),
        gps.random_circuits(model, circuit, draws=number(2), seed=seed),
        [direction.vectors, gps.random_directions(direction, draws=1, seed=seed)[0].vectors],
        values(gps.ablate(random_model, pairs, head, at=number(1), to=gps.Noise(1, seed))),
        values(gps.surprisal(model, pairs, of=number(1))),
    ]


@examples(4)
@given(cases(**PLAIN, **WITH_GRADIENTS, **LOGIT_DIFFERENCE))
def test_a_numpy_integer_is_an_integer(case):
    with lawfully(case):
        found, expected = (seeded_results(case.model, case.pairs, x) for x in (np.int64, int))
    assert found == expected


@examples(6)
@given(cases(**PLAIN, **LOGIT_DIFFERENCE, dtype=["float32"]))
def test_several_threads_get_what_one_gets(case):
    site = draw_site(case.family, case.random("threads"))
    vector = seeded(case.seed, site.width)

    def measure(scale):
        model = case.model.with_edits({site.ours: lambda x: x + scale * vector})
        return values(gps.logit_diff(model, case.pairs)), gps.generate(model, ["w3"], max_tokens=2)

    with lawfully(case), ThreadPoolExecutor(3) as pool:
        expected = list(map(measure, range(4)))
        assert list(pool.map(measure, [*range(4)] * 3)) == expected * 3
    assert "forward" not in vars(case.model.module)


@examples(8)
@given(cases(**PLAIN, **WITH_GRADIENTS, **LOGIT_DIFFERENCE))
def test_a_pair_and_its_reverse_are_one_item_to_a_direction(case):
    def reverse(pair):
        places = {name: both[::-1] for name, both in pair.positions.items()}
        return gps.Pair(pair.corrupted, pair.clean, pair.foil, pair.answer, positions=places)

    method = case.random("method").choice(["das", "mean", "probe"])
    with lawfully(case):
        both_ways = [*case.pairs, *map(reverse, case.pairs)]
        found, expected = (
            case.call(gps.find_direction, pairs, "L1resid", at="name", method=method, steps=3)
            for pairs in (both_ways, case.pairs)
        )
        assert (found.length, found.vectors) == (expected.length, expected.vectors)
        twice, once = (
            case.call(gps.probe_accuracy, pairs, expected, at="name")
            for pairs in (both_ways, case.pairs)
        )
        assert (twice.value, twice.interval) == (once.value, once.interval)


# Law 10


@examples(25)
@given(cases(**PLAIN, **LOGIT_DIFFERENCE))
def test_an_edit_that_changes_nothing_may_go_anywhere_among_others(case):
    draw = case.random("idle")
    host = draw.choice([whole("resid", 0), whole("mlp", 1), EMBED]).ours
    encoder, decoder, vector = seeded(case.seed, 3, 32) / 4
    sae = _sae_with(host, tuple(encoder.tolist()), tuple(decoder.tolist()))
    sites = [host, gps.Direction(host, vector), *(gps.Feature(sae, n) for n in range(3))]
    changes = [lambda x: x + 1, lambda x: x / 2 - 1, gps.Noise(0.5)]
    edits = [{draw.choice(sites): draw.choice(changes)} for _ in range(3)]
    with_idle = list(edits)
    with_idle.insert(draw.randrange(4), {draw.choice(sites): lambda x: x})
    note(f"{[list(each) for each in with_idle]}")

    def scores(all_edits):
        model = case.model
        for edit in all_edits:
            model = model.with_edits(edit)
        return values(gps.logit_diff(model, case.pairs))

    with lawfully(case):
        assert_agree(case, scores(with_idle), scores(edits))


def draw_site_and_part(case):
    """A site, and another that adds nothing to it at the same tokens."""
    draw = case.random("union")
    layer = draw.randrange(LAYERS)
    head, mlp = gps.Head(layer, draw.randrange(HEADS)), gps.MlpOut(layer)
    direction = gps.Direction(mlp, seeded(case.seed, 32))
    with_parts = [(gps.AttnOut(layer), head), (mlp, gps.Neuron(layer, 1)), (mlp, direction)]
    with_parts += [(gps.ResidPost(layer), part) for part in (head, mlp, gps.Embed())]
    return draw.choice([*with_parts, (gps.ResidPost(LAYERS - 1), gps.ResidPost(0)), (head, head)])


@examples(25)
@given(cases(**PLAIN, **WITH_GRADIENTS, metric_name=["logit difference", "prob_diff"]))
def test_a_tuple_of_sites_is_their_union(case):
    """Of values that replace. Noise and functions are applied at each site that is given them."""
    (site, part), draw = draw_site_and_part(case), case.random("order")
    both = tuple(draw.sample([site, part], 2))
    # An earlier layer's part also reaches later tokens, unless the site has those too.
    options = {"at": draw.choice(["all", "last"]), "unit": "raw", "metric": case.metric}
    note(f"{both} at {options['at']}")
    with lawfully(case):
        entries = [both, site]
        swept = [case.call(gps.sweep, case.pairs, entries, **options)]
        swept += [case.call(gps.attribute, case.pairs, entries, steps=n, **options) for n in (1, 2)]
        for found in [*swept, case.call(gps.direct_effects, case.pairs, entries)]:
            assert_agree(case, values(found[both]), values(found[site]))


# Law 11


@examples(25)
@given(cases(**PLAIN))
def test_a_patch_of_every_site_whose_weights_differ_gives_the_other_models_score(case):
    draw = case.random("versions")
    other = models(case.family, case.dtype, 1)[0]
    nodes = [node.ours for node in NODES if node.spot.point == "mlp"]
    differing = draw.sample([EMBED.ours, *nodes, *map(gps.AttnOut, range(LAYERS))], 2)
    into = draw.choice(SIDES)
    note(f"{differing} into {into}")
    with lawfully(case):
        source = case.model.with_weights(other, differing)
        options = {"at": "all", "into": into, "unit": "raw", "metric": case.metric}
        found = case.call(gps.patch, case.pairs, differing, source=source, **options)
        of_source = [getattr(each, SIDES[into == "clean"]) for each in found.scores.values()]
        assert_agree(case, patched(found), of_source)
        if "KL" not in case.metric_name:  # whose clean run is each model's own
            own = gps.score(source, case.pairs, on=into, metric=case.metric)
            assert_agree(case, of_source, values(own))
