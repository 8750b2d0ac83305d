"""Prompts in a chat template, against the template's own tokens."""

from dataclasses import replace

import pandas as pd
import pytest
import torch
from support.tiny import tiny_module
from transformers import AutoTokenizer

from gps_metrics import (
    CircuitError,
    Pair,
    activations,
    generate,
    in_chat,
    load_model,
    load_pairs,
    logit_diff,
    surprisal,
    tokens_at,
)

pytestmark = pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")
PAIR = Pair("Is ice cold?", "Is tea cold?", " Yes", " No", positions={"noun": ("ice", "tea")})
TURNS = (
    "{% for turn in messages %}[{{ turn.role }}] {{ turn.content }}\n{% endfor %}[assistant]\n\n"
)
THINKS = TURNS + "{% if enable_thinking is false %}<think></think>\n\n{% endif %}"
OPENS = TURNS + "<think>\n{% if enable_thinking is false %}</think>\n{% endif %}"


@pytest.fixture(scope="module")
def model():
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    return load_model(tiny_module("llama", vocab_size=len(tokenizer)), tokenizer, bos=True)


def user(text):
    return {"role": "user", "content": text}


def by_the_template(model, turns, **options):
    tokenizer = model.tokenizer
    tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True, **options).input_ids
    with torch.no_grad():
        logits = model.module(torch.tensor([tokens])).logits[0, -1]
    answer, foil = tokenizer.convert_tokens_to_ids(["Yes", "No"])
    return pytest.approx(float(logits[answer] - logits[foil]), abs=1e-4)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_has_a_bos_only_if_its_template_has(model, start):
    model.tokenizer.chat_template = start + TURNS
    pairs = in_chat(model, [PAIR])
    assert logit_diff(model, pairs).value == by_the_template(model, [user(PAIR.clean)])
    assert tokens_at(model, pairs[0], "noun", on="corrupted") == [" tea"]


def test_a_pair_that_is_made_from_a_chat_gets_no_bos_either(model):
    model.tokenizer.chat_template = TURNS
    (chat,) = in_chat(model, [PAIR])
    rebuilt = [replace(chat, id="a"), Pair(chat.clean + "", None, chat.answer, chat.foil)]
    for value in logit_diff(model, rebuilt).by_item.values():
        assert value == by_the_template(model, [user(PAIR.clean)])


def test_an_answer_does_not_run_on_from_the_reply(model):
    model.tokenizer.chat_template = TURNS
    assert in_chat(model, [Pair("Cold?\n", None, "Yes", "No")], reply="I say")[0].answer == " Yes"
    assert in_chat(model, [Pair("Cold?", None, "Yes", "No")], reply="I say")[0].foil == " No"
    for reply, answer, expected in [
        ("A:", "Yes", " Yes"),
        ('I say "', " Yes", "Yes"),
        ("It is", "4", " 4"),
    ]:
        assert in_chat(model, [Pair("Cold?", None, answer)], reply=reply)[0].answer == expected


@pytest.mark.parametrize(
    ("template", "ending"),
    [
        ("{% if thinking is not false %}Think.{% endif %}" + TURNS, "[assistant]\n"),
        (TURNS + "<|channel>thought", "<|channel>thought<channel|>\n\n"),
    ],
)
def test_other_ways_to_start_a_thought_are_known(model, template, ending):
    model.tokenizer.chat_template = template
    (chat,) = in_chat(model, [PAIR])
    assert (chat.clean.startswith("[user]"), chat.clean.endswith(ending)) == (True, True)


def test_today_is_always_the_same_day(model):
    model.tokenizer.chat_template = "{{ strftime_now('%d %b %Y %R, %D %%d') }}\n" + TURNS
    assert in_chat(model, [PAIR])[0].clean.startswith("26 Jul 2024 00:00, 07/26/24 %d\n")


def test_there_may_be_turns_before_the_prompt_and_after_it(model):
    model.tokenizer.chat_template = TURNS
    earlier = [user("Is fire hot?"), {"role": "assistant", "content": "Yes"}]
    found = logit_diff(model, in_chat(model, [PAIR], system="Be brief.", turns=earlier))
    system = {"role": "system", "content": "Be brief."}
    assert found.value == by_the_template(model, [system, *earlier, user(PAIR.clean)])

    later = [earlier[1], user("Are you sure?")]
    (pair,) = in_chat(model, [PAIR], turns=[user("Say: {prompt}"), *later])
    expected = by_the_template(model, [user(f"Say: {PAIR.clean}"), *later])
    assert logit_diff(model, [pair]).value == expected
    assert tokens_at(model, pair, "noun") == [" ice"]


@pytest.mark.parametrize("template", [THINKS, OPENS])
def test_a_reasoning_model_is_scored_after_its_thought(model, template):
    model.tokenizer.chat_template = template
    found = logit_diff(model, in_chat(model, [PAIR]))
    assert found.value == by_the_template(model, [user(PAIR.clean)], enable_thinking=False)
    assert found.method.endswith("with no thought before the answer")
    thinking = logit_diff(model, in_chat(model, [PAIR], enable_thinking=True))
    assert thinking.value == by_the_template(model, [user(PAIR.clean)])
    assert "no thought" not in thinking.method
    assert in_chat(model, [PAIR], reply="Hm.</think>")[0].clean.count("</think>") == 1


def test_an_option_that_the_template_lacks_is_refused(model):
    model.tokenizer.chat_template = THINKS
    with pytest.raises(CircuitError, match="has no option enable_thinkng"):
        in_chat(model, [PAIR], enable_thinkng=True)


def test_a_template_whose_chats_could_not_be_told_from_plain_prompts_is_refused(model):
    model.tokenizer.chat_template = TURNS
    with pytest.raises(CircuitError, match="bos_token"):
        in_chat(model, [PAIR], chat_template="Q: {{ messages[0].content }} A:")


@pytest.fixture
def like_gemma_it():
    """Its end of text is not its turn's end, which only its template names."""
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.add_tokens(["<end_of_turn>"])
    tokenizer.chat_template = "{{ bos_token }}" + TURNS.replace("}}\n", "}}<end_of_turn>\n")
    module = tiny_module("llama", vocab_size=len(tokenizer))
    module.lm_head = torch.nn.Linear(32, len(tokenizer))
    module.lm_head.bias.data[-1] = 9
    return load_model(module, tokenizer)


def test_a_turns_end_stops_a_text_and_ends_a_word(like_gemma_it):
    model = like_gemma_it
    chats = in_chat(model, [PAIR])
    (text,) = generate(model, chats)
    assert (text, text.finished) == ("", True)

    @torch.no_grad()
    def log_prob_of_word(word):
        tokens = model.tokenizer.encode(chats[0].clean + word)
        log_probs = model.module(torch.tensor([tokens])).logits[0].log_softmax(1)
        enders = [
            *model.backend.encoder.word_enders,
            1,
            *model.tokenizer.encode("<|endoftext|><end_of_turn>"),
        ]
        return float(log_probs[-2, tokens[-1]] + log_probs[-1, enders].logsumexp(0))

    expected = log_prob_of_word("Yes") - log_prob_of_word("No")
    assert logit_diff(model, chats, whole_word=True).value == pytest.approx(expected, abs=1e-4)


def test_a_templates_own_bos_is_not_steered(like_gemma_it):
    chats, steered = in_chat(like_gemma_it, [PAIR]), like_gemma_it.with_edits({"embed": "zero"})
    first, second = (activations(steered, chats, "embed", at=n)["embed"].any() for n in (0, 1))
    assert (first, second) == (True, False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tokenize": True}, "sets tokenize= itself"),
        ({"turns": ["Hello"]}, "is not a turn"),
        ({"turns": [user("{prompt} {prompt}")]}, "shows the prompt 2 times"),
    ],
)
def test_a_chat_that_cannot_be_made_is_refused(model, options, message):
    model.tokenizer.chat_template = TURNS
    with pytest.raises(CircuitError, match=message):
        in_chat(model, [PAIR], **options)


def test_a_design_stays_one_in_a_chat(model):
    model.tokenizer.chat_template = TURNS
    rows = pd.DataFrame({"item": [1, 1], "kind": ["a", "b"], "clean": ["Ice is", "Tea was"]})
    bits = surprisal(model, in_chat(model, load_pairs(rows, item="item", factors="kind")))
    difference = bits.by_item["1/a"] - bits.by_item["1/b"]
    assert bits.contrast(kind=("a", "b")).by_item == {"1": difference}
