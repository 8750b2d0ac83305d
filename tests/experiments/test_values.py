"""Getting activations out, and putting values in: what users see. The laws check the numbers."""

import random
import re

import pytest
import torch
from support.tiny import activation, tiny_model, tiny_module, word_tokenizer

from gps_metrics import (
    Circuit,
    CircuitError,
    Direction,
    Embed,
    Head,
    Inconclusive,
    MlpHidden,
    Neuron,
    Noise,
    Pair,
    ResidPost,
    ablate,
    activations,
    attribute,
    faithfulness,
    find_circuit,
    kl_from_clean,
    load_model,
    parse_site,
    patch,
    score,
    site_means,
    sweep,
)
from gps_metrics.engine.text.alignment import matching_tokens

PAIRS = [Pair(f"w3 w{n} w5", f"w3 w{n + 9} w5", " w1", " w2") for n in range(6, 10)]
UNEVEN = [*PAIRS[:2], Pair("w3 w7 w8 w9 w5", "w3 w4 w5", " w1", " w2")]
RAW = {"at": "last", "unit": "raw"}


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def tuned():
    module = tiny_module("llama")
    module.model.layers[1].mlp.down_proj.weight.data *= -1
    return load_model(module, word_tokenizer())


def test_activations_go_by_site_or_name_and_take_plain_sentences(model):
    with torch.inference_mode():
        read = activations(model, ["w3 w4", "w3 w5 w6"], [ResidPost(2), "L1H3"], at="last")
    assert (read["L2resid"].shape, read[Head(1, 3)].shape) == ((2, 32), (2, 12))
    torch.testing.assert_close(read["L1H3"][1], activation(model, "w3 w5 w6", Head(1, 3), -1))
    assert not read["L1H3"].is_inference()


def test_under_all_they_have_an_axis_of_tokens_and_are_float32():
    model = load_model(tiny_module("llama").bfloat16(), word_tokenizer())
    even, uneven = (
        activations(model, pairs, Embed(), at="all")["embed"] for pairs in (PAIRS, UNEVEN)
    )
    assert (even.shape, even.dtype) == ((4, 3, 32), torch.float32)
    assert [len(rows) for rows in uneven.unbind()] == [3, 3, 5]


def test_the_hidden_vector_is_all_the_neurons(model):
    read = activations(model, PAIRS, [MlpHidden(1), Neuron(1, 7)], at="last")
    torch.testing.assert_close(read["L1mlp_hidden"][:, 7:8], read["L1N7"])
    assert [parse_site(str(site)) for site in (MlpHidden(1), Embed().at(2))] == [
        MlpHidden(1),
        Embed().at(2),
    ]


def test_a_directions_features_are_along_its_own_vectors(model):
    axes = Direction("L1resid", 3 * torch.eye(32)[[5, 2]], "axes")
    read = activations(model, PAIRS, [axes, "L1resid"], at="last")
    torch.testing.assert_close(read[axes], read["L1resid"][:, [5, 2]])


def test_one_prompts_activations_put_into_the_other_are_a_patch(model):
    theirs = activations(model, PAIRS, ["L1H1", "L2mlp"], at="last", on="corrupted")
    expected = patch(model, PAIRS, list(theirs), into="clean", **RAW)
    assert expected.largest > 0.01
    assert (ablate(model, PAIRS, list(theirs), at="last", to=theirs) - expected).largest < 1e-5


def test_noise_that_is_added_twice_is_drawn_twice(model):
    def embedded(each):
        return activations(each, PAIRS, "embed", at="all")["embed"]

    once = model.with_edits({Embed(): Noise(1)})
    twice = once.with_edits({Embed(): Noise(1)})
    assert float((embedded(twice) - embedded(model)).std()) == pytest.approx(2**0.5, rel=0.1)
    again = ablate(once, PAIRS, Embed(), at="all", to=Noise(1))
    assert again.value == pytest.approx((score(twice, PAIRS) - score(once, PAIRS)).value, abs=1e-4)


def test_noise_depends_on_the_seed_and_the_prompt_and_not_on_the_order(model):
    def drawn(pairs, noise):
        noisy = model.with_edits({Embed(): noise})
        return torch.sub(
            *(activations(m, pairs, "embed", at="all")["embed"] for m in (noisy, model))
        )

    noise = drawn(PAIRS, Noise(0.5))
    assert float(noise.std()) == pytest.approx(0.5, rel=0.1)
    torch.testing.assert_close(drawn(PAIRS[::-1], Noise(0.5)).flip(0), noise)
    # The prompts start alike, and end otherwise.
    torch.testing.assert_close(noise[0, 0], noise[1, 0])
    assert not torch.allclose(noise[0, -1], noise[1, -1])
    assert not torch.allclose(noise, drawn(PAIRS, Noise(0.5, seed=1)))


def test_a_method_says_when_prompts_were_aligned(model):
    def methods(pairs):
        return [
            patch(model, pairs, "L1H1", at="all", unit="raw").method,
            ablate(model, pairs, "L1H1", at="all", to="mean").method,
            ablate(model, pairs, "L1H1", at="all", to="resample", over=PAIRS).method,
            ablate(model, pairs, keep=Circuit(["L1H1->output"]), to="resample").method,
        ]

    assert ["aligned" in method for method in methods(UNEVEN)] == [True] * 4
    assert ["aligned" in method for method in methods(PAIRS)] == [False] * 4
    assert "aligned" not in patch(model, UNEVEN, "L1H1", **RAW).method


@pytest.mark.parametrize("at", ["all", "all of name"])
def test_a_mean_over_many_unequal_prompts_is_that_of_each_ones_aligned_tokens(model, at):
    """Where a name's first word has no counterpart, that is the token before the source's name."""
    draw = random.Random(0)

    def words(first):
        return " ".join(f"w{draw.randint(first, first + 3)}" for _ in range(draw.randint(1, 4)))

    names = [words(20) for _ in range(150)]
    texts = {f"{words(3)} {name} {words(3)}": name for name in names}
    pairs = [Pair(text, None, " w1", " w2", positions={"name": texts[text]}) for text in texts]
    prompts = [item.positions("clean") for item in model.backend.encode(pairs)]
    seen = activations(model, pairs, "L1mlp", at="all")["L1mlp"].unbind()
    found = list(ablate(model, pairs, "L1mlp", at=at, to="mean").by_item.values())
    for number in range(0, len(pairs), 15):
        matches = [torch.tensor(matching_tokens(prompts[number], each, at)) for each in prompts]
        mean = sum(rows[its - 1] for rows, its in zip(seen, matches, strict=True)) / len(pairs)
        expected = ablate(model, [pairs[number]], "L1mlp", at=at, to=mean)
        assert found[number] == pytest.approx(expected.value, abs=1e-4)


def test_a_source_model_gives_a_share_of_the_gap_between_the_models(model, tuned):
    prompts = [Pair(PAIRS[1].clean, None, " w1", " w2")]
    options = {"at": "all", "into": "clean", "source": tuned}
    shares = sweep(model, prompts, ["L0mlp", "L1mlp"], **options)
    assert [each.value for each in shares.values()] == pytest.approx([0, 1], abs=1e-4)
    assert shares["L1mlp"].scores["0"].corrupted == pytest.approx(score(tuned, prompts).value)
    full, screened = (sweep(model, prompts, model.heads, top=top, **options) for top in (None, 1))
    assert list(screened) == list(full.top(1))
    with pytest.raises(Inconclusive, match=r"The gap between the models is 0\.00"):
        patch(model, prompts, "L1mlp", at="all", into="clean", source=model)


@pytest.mark.parametrize("into", ["clean", "corrupted"])
def test_a_source_model_is_compared_with_the_targets_clean_run(model, tuned, into):
    options = {"at": "last", "into": into, "source": tuned, "metric": kl_from_clean}
    assert patch(model, PAIRS[:1], "L3resid", **options).value == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("foil", [" w2", " w2 w7 w8"])
def test_a_source_model_reaches_an_answers_later_tokens(model, tuned, foil):
    pairs, options = [Pair("w3", None, " w1 w5", foil)], {"at": "all", "into": "clean"}
    patched = patch(model, pairs, "L1mlp", source=tuned, unit="raw", **options)
    assert patched.scores["0"].patched == pytest.approx(score(tuned, pairs).value, abs=1e-4)


@pytest.mark.parametrize("to", [lambda x: x + 1, Noise(1)], ids=["function", "noise"])
def test_a_token_that_two_sites_name_is_ablated_once(model, to):
    once, twice = (
        ablate(model, PAIRS, ["L1resid@all", *more], to=to) for more in ([], ["L1resid@-1"])
    )
    assert (once - twice).largest < 1e-5 < once.largest


def test_values_may_be_a_list_a_number_or_zero(model):
    rows = list(activations(model, UNEVEN, "L1H1", at="all")["L1H1"].unbind())
    assert ablate(model, UNEVEN, "L1H1", at="all", to=rows).largest < 1e-5
    zeroed = ablate(model, PAIRS, ["L1N3", "L1H1"], at="all")
    given = ablate(model, PAIRS, ["L1N3", "L1H1"], at="all", to={"L1N3": 0, "L1H1": "zero"})
    assert (given - zeroed).largest < 1e-5 < zeroed.largest


def test_a_pair_in_which_nothing_differs_does_not_make_a_metric_flat(model):
    pairs = [PAIRS[0], Pair("w3 w4", "w3 w4", " w1", " w2")]
    (estimate,) = attribute(model, pairs, ["L1resid"], metric=kl_from_clean, **RAW).values()
    assert estimate.by_item["0"] < estimate.by_item["1"] == 0


def hinge(prediction):
    return (prediction.logits[4] - 100).relu()


@pytest.mark.parametrize("metric", [kl_from_clean, hinge])
def test_a_flat_metric_is_refused_by_attribute_and_swept_in_full(model, metric):
    options = {"into": "clean", "metric": metric, **RAW}
    with pytest.raises(CircuitError, match="is flat in the clean run"):
        attribute(model, PAIRS, model.heads, **options)
    (leader,) = sweep(model, PAIRS, model.heads, top=1, **options).values()
    assert "not screened, since the metric is flat: 16 of 16" in leader.method


def test_steps_get_past_a_minimum_but_not_past_a_plateau(model):
    options = {"into": "clean", "steps": 4, **RAW}
    assert attribute(model, PAIRS, ["L1resid"], metric=kl_from_clean, **options)["L1resid"] > 0
    with pytest.raises(CircuitError, match="is flat"):
        attribute(model, PAIRS, ["L1resid"], metric=hinge, **options)
    with pytest.raises(CircuitError, match="is flat"):
        find_circuit(model, PAIRS[:1], nodes=2, metric=lambda p: (1e3 * kl_from_clean(p)).round())


def test_a_model_that_is_loaded_under_inference_mode_has_gradients_or_says_why_not(checkpoint):
    with torch.inference_mode():
        loaded, built = load_model(checkpoint), tiny_model()
        assert attribute(loaded, PAIRS, ["L1resid"], **RAW)["L1resid"].largest > 0.01
        with pytest.raises(CircuitError, match="made under inference_mode"):
            attribute(built, PAIRS, ["L1resid"], **RAW)


def put(to, site="L1resid", at="last", pairs=PAIRS):
    return lambda model: ablate(model, pairs, site, at=at, to=to)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (put(torch.ones(31)), r"are \[31\], and its activations in these pairs are \[4, 32\]"),
        (put(torch.ones(3, 32)), r"are \[3, 32\].* are \[4, 32\]"),
        (put(torch.ones(4, 32), at="all"), r"are \[4, 32\].* are \[4, 3, 32\]"),
        (put(torch.ones(3, 32), at="all", pairs=UNEVEN), r"\[3, 32\].* \[3, 3 to 5, 32\]"),
        (put(torch.ones(1)), r"are \[1\]"),
        (put(2.0), r"are \[1\]"),
        (put(torch.tensor(1.0)), r"are \[1\]"),
        (put(torch.ones(3, 32), at="all", pairs=PAIRS[:3]), "as many pairs as tokens"),
        (put(torch.sin, ["L1mlp_hidden", "L1N3"]), "L1N3@last is a part of L1mlp_hidden@last"),
        (lambda m: ablate(m, PAIRS, "L1mlp_hidden", at="all", keep="L1N3"), "Ablate neurons"),
        (put(torch.full([32], torch.nan)), "have a NaN"),
        (put(0), "to=0 is not a kind of ablation"),
        (put({"L2resid": torch.ones(32)}), "no values for L1resid@last"),
        (put({"L1resid@all": torch.ones(32)}), "no values for L1resid@last"),
        (put({"L1resid": "mean"}), "cannot be given 'mean'"),
        (put({}), "No sites"),
        (put(lambda x: x[:, :5]), r"is given \[10, 32\], and returns \[10, 5\]"),
        (put(lambda x: None), "returns None"),
        (put(lambda x: x + torch.ones(5)), r"fails on its activations, such as \[10, 32\]"),
        (put(lambda x: x - x.mean(dim=0)), "another value alone than among others"),
        (put(lambda x: x + torch.randn_like(x)), r"Noise\(std\)"),
        (lambda m: Noise(-1), "above 0"),
        (lambda m: site_means(m, UNEVEN, "L1H1", at="all"), "they have 3 to 5"),
        (lambda m: activations(m, "w3 w4", "L1H1", at="last"), "is not a list"),
        (lambda m: activations(m, PAIRS, Embed(2), at="last"), "only the first layer"),
        (lambda m: patch(m, PAIRS, "L1H1", source="clean", **RAW), "source='clean' is not a model"),
        (
            lambda m: patch(m, PAIRS, "L1H1", source=tiny_model(num_hidden_layers=2), **RAW),
            "source= has 2 layers of 4 heads, 32 wide, and the model has 4 layers",
        ),
        (
            lambda m: patch(m, PAIRS, "L1H1", source=tiny_model(head_dim=8), **RAW),
            r"is \[32\] in source=, and \[48\] in the model",
        ),
        (
            lambda m: patch(
                m, PAIRS, "L1H1", source=load_model(m.module, m.tokenizer, bos=False), **RAW
            ),
            "as other tokens",
        ),
        (
            lambda m: faithfulness(
                m, PAIRS, keep=Circuit(["L1H1->output"]), to=site_means(m, PAIRS, m.heads, at="all")
            ),
            "no values for embed@all",
        ),
    ],
)
def test_bad_values_are_an_error_with_both_shapes_or_the_cause(model, call, message):
    with pytest.raises(CircuitError, match=message):
        call(model)


def test_two_directions_with_one_name_are_two_sites(model):
    axes = torch.eye(32)[:2]
    first, second = (Direction(ResidPost(1), axis, "number") for axis in axes)

    def ablated(sites, **options):
        return ablate(model, PAIRS, sites, at="last", **options).value

    assert ablated([first, second]) == pytest.approx(ablated(Direction(ResidPost(1), axes)))
    assert ablated([first, second], keep=first) == pytest.approx(ablated(second))
    assert second not in activations(model, PAIRS, first, at="last")
    with pytest.raises(CircuitError, match="would not be ablated anyway"):
        ablated(first, keep=second)


def test_the_embedding_is_a_dot_beside_the_layers_curve(model):
    def n_dots(sites):
        svg = sweep(model, PAIRS, [*sites, *model.layers, *model.mlps], **RAW).plot().svg
        marks = svg.partition("role-legend")[0]
        return len(re.findall(r'<path transform="translate[^>]* opacity="1"', marks))

    assert (n_dots([]), n_dots([Embed()])) == (0, 1)
