"""Queries, keys, values and patterns as sites: what is held, and what is refused."""

import pytest
import torch
from support.tiny import tiny_model

import gps_metrics as gps
from benchmarks.families.tiny_models import tiny_module, word_tokenizer
from gps_metrics import CircuitError, Key, Pair, Pattern, Query, Value

EQUAL = [Pair("w3 w10 w4 w5", "w3 w20 w4 w6", " w1", " w2")]
UNEQUAL = [Pair("w3 w10 w4 w5", "w3 w20 w7 w4 w6", " w1", " w2")]
PATTERN, KEY = Pattern(1, 2).at("last"), Key(1, 2).at("last")


def test_a_pattern_is_read_from_its_name():
    assert gps.parse_site("L1H2pattern@last") == PATTERN


def test_a_held_pattern_stops_what_a_query_does_and_not_what_a_value_does():
    held = tuple(Pattern(0, head) for head in range(4))

    def through_pattern(kind):
        site = [kind(0, head) for head in range(4)]
        swept = gps.mediation(tiny_model(), EQUAL, site, through=[held], at="last")
        return swept[held].value

    assert through_pattern(Query) == pytest.approx(1, abs=1e-3)
    assert through_pattern(Value) == pytest.approx(0, abs=1e-3)


def test_patterns_are_held_between_prompts_of_unequal_length():
    """The last layer's heads then give what they gave, if their values are held too."""
    model = tiny_model()
    last = [head for head in model.heads if head.layer == model.n_layers - 1]
    inside = tuple(kind(x.layer, x.head) for x in last for kind in (Pattern, Value))
    through = [inside, inside[::2], tuple(last)]
    swept = gps.mediation(model, UNEQUAL, gps.ResidPost(0), through=through, at="all")
    both, patterns, heads = (each.value for each in swept.values())
    assert both == pytest.approx(heads, abs=1e-3)
    assert abs(patterns - heads) > 0.01


def test_a_mean_of_patterns_may_be_over_longer_prompts():
    longer, as_long = ([Pair(f"w8 w9 w7{end}")] for end in (" w6 w6 w6", " w5"))
    one, other = (
        gps.ablate(tiny_model(), EQUAL, Pattern(1, 2), at=2, to="mean", over=over).value
        for over in ([*longer, *EQUAL], [*as_long, *EQUAL])
    )
    assert one == pytest.approx(other, abs=1e-5)
    assert abs(one) > 1e-4


def test_a_rotation_is_found_beside_far_larger_features():
    """As in Pythia's later layers, which rotate a quarter of each query."""
    module = tiny_module("gpt_neox")
    module.gpt_neox.layers[1].attention.query_key_value.bias.data.view(4, 3, -1)[:, 0, -1] = 1e5
    with pytest.raises(CircuitError, match="rotary embedding"):
        gps.patch(gps.load_model(module, word_tokenizer()), UNEQUAL, Query(1, 2), at="last")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: gps.patch(m, UNEQUAL, KEY), "rotary embedding, and 'last' is at other token"),
        (lambda m: gps.patch(m, UNEQUAL, PATTERN), "a weight for each token up to its own"),
        (lambda m: gps.ablate(m, UNEQUAL, KEY, to="mean"), "in a prompt of the mean"),
        (lambda m: gps.ablate(m, EQUAL, KEY, to=torch.ones(12)), "so a tensor would mean"),
        (lambda m: gps.ablate(m, EQUAL, gps.Direction(KEY, [1.0] * 12)), "so a direction would"),
        (lambda m: gps.find_direction(m, EQUAL, KEY), "so a direction would"),
        (lambda m: gps.ablate(m, EQUAL, PATTERN, to=torch.ones_like), "as wide as its prompt"),
        (lambda m: gps.ablate(m, EQUAL, PATTERN, to=gps.Noise(1)), "as wide as its prompt"),
        (lambda m: gps.patch(m, EQUAL, PATTERN, source=m), "as wide as its prompt"),
        (lambda m: gps.random_vectors(m, EQUAL, PATTERN), "as wide as its prompt"),
        (lambda m: gps.path_patch(m, EQUAL, "L0H0@last", to=PATTERN), "A path cannot end"),
        (lambda m: gps.direct_effects(m, EQUAL, [Value(1, 2)]), "has no direct effect"),
        (lambda m: m.with_edits({Value(1, 2): torch.neg}), "only an experiment can edit"),
        (lambda m: gps.patch(m.with_engine("transformer_lens"), EQUAL, KEY), "Use the fast"),
    ],
)
def test_what_would_mean_something_else_is_refused(call, message):
    with pytest.raises(CircuitError, match=message):
        call(tiny_model())
