"""Continuations, and claims about them. tests/laws holds them to plain passes under edits."""

import collections
import html

import pytest
import torch
from support.suite import run
from support.tiny import WORDS, tiny_model, tiny_module, word_tokenizer

from benchmarks.families import tiny_models
from gps_metrics import (
    CircuitError,
    Pair,
    ResidPost,
    generate,
    in_chat,
    load_model,
    surprisal,
    top_tokens,
)

PROMPTS = [" ".join(WORDS[3:][:length]) for length in (2, 7, 4, 5, 9)]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", vocab_size=43)


def shapes_of_passes(model, **options):
    """Of the tokens that the embedding is given while it generates."""
    embedding, shapes = model.module.get_input_embeddings(), []
    generate(model, PROMPTS[:1], max_tokens=1)  # its checks come first
    with pytest.MonkeyPatch.context() as patch:
        forward = type(embedding).forward
        patch.setattr(
            type(embedding), "forward", lambda *x: shapes.append(x[1].shape) or forward(*x)
        )
        generate(model, PROMPTS, **options)
    return shapes


def test_prompts_of_any_length_share_a_batch_and_the_cache(model):
    steered = model.with_edits({"L1resid": torch.tanh, "L0H1@last": "zero"})
    first, *steps, _, _ = shapes_of_passes(steered, max_tokens=4)
    assert (first, steps) == ((5, 10), [(5, 1)] * 3)


@pytest.mark.parametrize("family", ["roberta", "mamba", "rwkv", "openai-gpt"])
def test_a_family_that_misreads_padding_or_has_no_cache_gets_plain_texts(family):
    model = load_model(tiny_models.tiny_module(family, vocab_size=43), word_tokenizer())
    for prompt, text in zip(PROMPTS, generate(model, PROMPTS, max_tokens=4), strict=True):
        tokens = model.tokenizer.encode(prompt)
        while len(tokens) < len(prompt.split()) + 5 and tokens[-1] != 1:
            tokens.append(int(model.module(torch.tensor([tokens])).logits[0, -1].argmax()))
        assert f"<s> {prompt}{text}" == model.tokenizer.decode(tokens).removesuffix("</s>")


def test_a_checkpoints_own_settings_play_no_part_but_its_end_tokens_do(model):
    (expected,) = generate(model, PROMPTS[:1], max_tokens=8)
    other = tiny_model("llama", vocab_size=43)
    config = other.module.generation_config
    config.update(do_sample=True, repetition_penalty=9.0, suppress_tokens=list(range(3, 30)))
    assert generate(other, PROMPTS[:1], max_tokens=8) == [expected]
    assert other.module.generation_config is config

    end = expected.split()[2]
    config.eos_token_id = [1, other.tokenizer.encode(end)[-1]]
    (ended,) = generate(other, PROMPTS[:1], max_tokens=8)
    assert ended.split() == expected.split()[: expected.split().index(end)]
    assert (ended.finished, expected.finished) == (True, False)


def test_a_draw_depends_on_its_prompt_and_seed_alone(model):
    def drawn(prompts, seed=0):
        return generate(model, prompts, max_tokens=6, temperature=1, seed=seed)

    assert drawn(PROMPTS)[::-1] == drawn(PROMPTS[::-1])
    assert drawn(PROMPTS)[2] == drawn(PROMPTS[2:3])[0]
    assert drawn(PROMPTS) != drawn(PROMPTS, seed=1)
    assert len(set(drawn(PROMPTS[:1] * 4))) > 1


def test_draws_follow_the_models_probabilities_within_top_p(model):
    (top,) = top_tokens(model, PROMPTS[:1], count=43)
    sharpened = torch.tensor(top.probabilities).square()
    sharpened /= sharpened.sum()
    top_p = float(sharpened[:3].sum()) - 1e-4
    texts = generate(model, PROMPTS[:1] * 600, max_tokens=1, temperature=0.5, top_p=top_p)
    counts = collections.Counter(texts)
    assert set(counts) == set(top[:3])
    expected = (sharpened[:3] / sharpened[:3].sum()).tolist()
    assert [counts[token] / 600 for token in top[:3]] == pytest.approx(expected, abs=0.06)
    assert texts.count(bool).interval is None  # one prompt, however often


def test_the_method_says_which_tokens_an_edit_reaches(model):
    steered = model.with_edits({ResidPost(1): torch.tanh, ResidPost(0).at("all"): torch.sin})
    assert generate(steered, PROMPTS).method.endswith(
        "L1resid edited in every token but a BOS; L0resid@all edited in the prompt alone"
    )


def test_bfloat16_chooses_by_float32_logits():
    model = load_model(tiny_module("llama", vocab_size=43).bfloat16(), word_tokenizer())
    first = [tokens[0] for tokens in top_tokens(model.with_engine("general"), PROMPTS[2:4])]
    assert generate(model, PROMPTS[2:4], max_tokens=1) == first


def test_a_chats_texts_are_shown_with_their_plain_prompts(model):
    template = "<s> w20 {{ messages[0].content }} w21"
    (text,) = generate(model, in_chat(model, ["w3 w4"], chat_template=template), max_tokens=3)
    assert text.prompt == "w3 w4"
    assert [text] == generate(model, ["w20 w3 w4 w21"], max_tokens=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_tokens": 0}, "not a number of tokens"),
        ({"max_tokens": 5000}, "run past the 2048"),
        ({"temperature": -1}, "temperature=-1"),
        ({"top_p": 0.9}, "with a temperature above 0"),
    ],
)
def test_bad_settings_are_refused(model, options, message):
    with pytest.raises(CircuitError, match=message):
        generate(model, PROMPTS, **options)


def test_a_space_at_a_prompts_end_is_left_to_the_model(model):
    spaced = generate(model, ["w3 w4 "], temperature=1)
    assert spaced == generate(model, ["w3 w4"], temperature=1)
    assert spaced.method.endswith("with stray spaces mended")


def test_a_nan_is_an_error():
    model = tiny_model("llama")
    model.module.model.embed_tokens.weight.data[model.tokenizer.encode("w39")[-1]] = torch.nan
    with pytest.raises(CircuitError, match="NaN"):
        generate(model, ["w3 w39", "w4"])


def test_surprisal_per_token_is_the_mean_over_those_that_have_one(model):
    without_bos = load_model(model.module, model.tokenizer, bos=False)
    for each, n_tokens in [(model, 3), (without_bos, 2)]:
        total, mean = (surprisal(each, ["w3 w4 w5"], per_token=x).value for x in (False, True))
        assert mean == pytest.approx(total / n_tokens)
    with pytest.raises(CircuitError, match="no surprisal with nothing before it"):
        surprisal(without_bos, [Pair("w3")], per_token=True)


def test_the_report_shows_every_counted_text_as_text(pytester, checkpoint):
    source = """
        def test_it(circuit_model, claim):
            circuit_model.tokenizer.add_tokens(["<b>&x</b>"])
            prompts = ["w3<b>&x</b>", "w4 w5", "w6"]
            steered = circuit_model.with_edits({"L1resid": "zero"})
            with_it = generate(steered, prompts, max_tokens=3)
            without = generate(circuit_model, prompts, max_tokens=3)
            claim.show("Plain", without)
            claim.show("Lens", logit_lens(circuit_model, PAIRS, at="each"))
            claim.show("Effects", direct_effects(circuit_model, PAIRS))
            claim.show("Pattern", attention_pattern(circuit_model, PAIRS[0], "L0H0"))
            assert claim(with_it.count(lambda text: "w39" in text)) > without.count(bool)
    """
    outcome = run(pytester, f"--circuit-model={checkpoint}", source=source)
    attachments = outcome.claims["test_it"]["attachments"]
    assert [each["kind"] for each in attachments] == ["table", "heatmap", "dots", "heatmap"] + [
        "table"
    ] * 2
    steered, plain = attachments[-2:]
    assert "edited at L1resid" in steered["title"] and "edited" not in plain["title"]
    assert [row["counted"] for row in steered["data"]] == [False] * 3
    page = (pytester.path / "out" / "report.html").read_text()
    assert html.escape("w3<b>&x</b>") in page and "<b>&x" not in page
    assert outcome.exit == 1 and "'w4 w5' -> " in outcome.output


@pytest.mark.parametrize("make", [generate, top_tokens])
def test_no_count_of_texts_is_silently_0(model, make):
    found = make(model, PROMPTS)
    for plain in (found[:3], found + found, sorted(found)):
        with pytest.raises(CircuitError, match="on a plain list"):
            plain.count(lambda _: True)
    with pytest.raises(CircuitError, match="given no condition"):
        found.count("w3")
    found += make(model, PROMPTS)
    with pytest.raises(CircuitError, match="several calls"):
        found.count(bool)


def test_a_side_effect_that_no_edit_can_reach_is_refused(model):
    with pytest.raises(CircuitError, match="edits all come too late"):
        surprisal(model.with_edits({"L1resid@last": "zero"}), PROMPTS, per_token=True)


def test_a_tiny_temperature_is_greedy(model):
    assert generate(model, PROMPTS, temperature=1e-50) == generate(model, PROMPTS)
