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
UNLIKE = [" ".join(WORDS[length:][:length]) for length in (7, 8, 9)]
# Two long starts, one within the other.
ALIKE = [" ".join(WORDS[3:][:n] + WORDS[end:][:2]) for n in (20, 30) for end in (5, 9, 12)]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama", vocab_size=43)


def plain_text(model, prompt, n_tokens):
    """With its prompt, from a whole pass for each token."""
    tokens = model.tokenizer.encode(prompt)
    while len(tokens) <= len(prompt.split()) + n_tokens and tokens[-1] != 1:
        tokens.append(int(model.module(torch.tensor([tokens])).logits[0, -1].argmax()))
    return model.tokenizer.decode(tokens).removesuffix("</s>")


def shapes_of_passes(model, prompts, **options):
    """Of the tokens that the embedding is given while it generates."""
    embedding, shapes = model.module.get_input_embeddings(), []
    generate(model, ["w3"], max_tokens=1)  # its checks come first
    with pytest.MonkeyPatch.context() as patch:
        forward = type(embedding).forward

        def noting(layer, tokens, *others):
            shapes.extend([tokens.shape] if layer is embedding else [])
            return forward(layer, tokens, *others)

        patch.setattr(type(embedding), "forward", noting)
        generate(model, prompts, **options)
    return shapes


def test_prompts_of_any_length_share_a_batch_and_the_cache(model):
    steered = model.with_edits({"L1resid": torch.tanh, "L0H1@last": "zero"})
    assert shapes_of_passes(steered, UNLIKE, max_tokens=4)[:4] == [(3, 10)] + [(3, 1)] * 3


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "gpt2", "bloom", "gemma4_text"])
def test_what_prompts_start_with_runs_once(family):
    model = load_model(tiny_models.tiny_module(family, vocab_size=43), word_tokenizer())
    prompts = [*ALIKE, "w7"]
    for prompt, text in zip(prompts, generate(model, prompts, max_tokens=4), strict=True):
        assert f"<s> {prompt}{text}" == plain_text(model, prompt, 4)
    assert model.executors["generation"] is None
    assert sum(shape.numel() for shape in shapes_of_passes(model, prompts, max_tokens=1)) < 60


def test_an_edit_at_a_position_is_not_shared_with_a_prompt_that_has_none_there(model):
    steered = model.with_edits({"L0resid@-5": "zero", "L1resid": torch.tanh})
    prompts = [" ".join(WORDS[3:][:length]) for length in (20, 22, 26, 30, 31)]
    assert generate(steered, prompts) == [generate(steered, [each])[0] for each in prompts]
    assert steered.executors["generation"] is None


def test_a_trial_stands_for_later_batches_that_ask_no_more():
    model = tiny_model("llama", vocab_size=43)
    steered, other = (model.with_edits({"L1resid": edit}) for edit in (torch.tanh, torch.sin))

    def is_tried(model, prompts=UNLIKE, max_tokens=3):
        return shapes_of_passes(model, prompts, max_tokens=max_tokens)[-1] != (len(prompts), 1)

    assert [is_tried(each) for each in (steered, steered, other, model)] == [1, 0, 1, 1]
    assert not is_tried(model.with_edits({"L0resid": torch.tanh}))
    assert not is_tried(model, UNLIKE[1:])
    assert is_tried(model, max_tokens=4)
    assert is_tried(model, [*UNLIKE[1:], "w6 w7 w8 w9 w10 w11"])
    assert is_tried(model, [f"{each} w3" for each in UNLIKE])


@pytest.mark.parametrize("family", ["phi4_multimodal", "phi3", "deepseek_v32"])
def test_no_trial_stands_for_a_text_that_grows_past_a_length_at_which_a_model_changes(family):
    """Phi drops its cache past 24 tokens, and sparse attention breaks ties by a batch's shape."""
    model = load_model(tiny_models.tiny_module(family, vocab_size=43), word_tokenizer())
    for lengths in [26], [22], [29, 26, 23, 21, 4]:
        prompts = [" ".join(WORDS[length % 7 :][:length]) for length in lengths]
        for prompt, text in zip(prompts, generate(model, prompts, max_tokens=4), strict=True):
            assert f"<s> {prompt}{text}" == plain_text(model, prompt, 4)


def test_positions_that_start_again_after_a_shared_start_are_noticed(monkeypatch):
    model = tiny_model("llama", vocab_size=43)
    forward = type(model.module.model).forward

    def from_0(decoder, input_ids, position_ids=None, **options):
        positions = torch.arange(input_ids.shape[1])[None] if position_ids is None else position_ids
        return forward(decoder, input_ids, position_ids=positions, **options)

    monkeypatch.setattr(type(model.module.model), "forward", from_0)
    # Neither the longest nor the shortest goes on from another's start.
    prompts = [" ".join(WORDS[:2:-1]), *(f"w3 {each}" for each in ALIKE[3:]), "w4"]
    prompts += [" ".join(["w3", *WORDS[3:15], *WORDS[3:20], end]) for end in ("w3", "w4", "w5")]
    for prompt, text in zip(prompts, generate(model, prompts, max_tokens=3), strict=True):
        assert f"<s> {prompt}{text}" == plain_text(model, prompt, 3)
    assert "no start of a prompt was shared" in model.executors["generation"]


@pytest.mark.parametrize("family", ["roberta", "mamba", "rwkv", "openai-gpt"])
def test_a_family_that_misreads_padding_or_has_no_cache_gets_plain_texts(family):
    model = load_model(tiny_models.tiny_module(family, vocab_size=43), word_tokenizer())
    for prompt, text in zip(PROMPTS, generate(model, PROMPTS, max_tokens=4), strict=True):
        assert f"<s> {prompt}{text}" == plain_text(model, prompt, 4)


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
