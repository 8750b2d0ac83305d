"""Many heads' attention at once, to a position or to a key that is counted from the query."""

import pytest
import torch
from support.tiny import tiny_model, tiny_module, word_tokenizer

from gps_metrics import (
    Circuit,
    CircuitError,
    Head,
    Pair,
    attention,
    load_model,
    sweep_attention,
)

TEXTS = ["w3 w4 w5", "w3 w4 w6 w7", "w8 w4 w5", "w3 w9 w4 w5 w6"]
PAIRS = [Pair(text) for text in TEXTS]
NAMING_QUERY = [Pair("w3 w4 w5 w6", positions={"query": "w5"})]


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


def pattern(model, text, head, bos=True):
    tokens = torch.tensor([model.tokenizer.encode(text, add_special_tokens=bos)])
    with torch.no_grad():
        return model.module(tokens, output_attentions=True).attentions[head.layer][0, head.head]


@pytest.mark.parametrize("engine", ["fast", "general", "transformer_lens"])
@pytest.mark.parametrize(
    ("query", "key", "cells"),
    [
        ("all", 1, lambda weights: weights[1:, 2]),
        ("last", "all", lambda weights: weights[-1, 1:].sum()),
        ("last", "query-2", lambda weights: weights[-1, -3]),
        ("all", "query", lambda weights: weights[1:, 1:].diagonal()),
        ("all", "query - 2", lambda weights: weights[1:, 1:].diagonal(-2)),
    ],
)
def test_many_heads_attend_in_unequal_prompts_as_in_plain_passes(model, engine, query, key, cells):
    heads = [Head(2, 3), Head(2, 1), Head(0, 1), Head(0, 2), Head(2, 0)]
    found = sweep_attention(model.with_engine(engine), iter(PAIRS), heads, query=query, key=key)
    assert list(found) == heads
    for head in heads:
        expected = [float(cells(pattern(model, text, head)).mean()) for text in TEXTS]
        assert list(found[head].by_item.values()) == pytest.approx(expected, abs=1e-6)
        assert ("that have such a key" in found[head].method) == (key == "query - 2")


def test_without_a_bos_the_first_token_is_a_key():
    model = load_model(tiny_module("llama"), word_tokenizer(), bos=False)
    model.module.set_attn_implementation("eager")
    found = attention(model, PAIRS[:1], "L1H2", query="all", key="query-1")
    expected = pattern(model, TEXTS[0], Head(1, 2), bos=False).diagonal(-1).mean()
    assert found.value == pytest.approx(float(expected), abs=1e-6)


def test_the_corrupted_prompt_is_read_with_its_own_positions(model):
    pair = Pair("w3 w4 w5", "w3 w6 w7 w4 w5", positions={"word": "w4"})
    found = attention(model, [pair], "L1H2", query="last", key="word", on="corrupted")
    assert found.value == pytest.approx(float(pattern(model, pair.corrupted, Head(1, 2))[5, 4]))
    assert found.method == "attention of L1H2 from last to word on the corrupted prompts"


def test_a_pairs_own_position_named_query_keeps_its_meaning(model):
    def share(query, key):
        return attention(model, NAMING_QUERY, "L1H2", query=query, key=key).value

    assert share("last", "query") == share("last", 2) != share("last", "last")
    assert share("query", "query-1") == share(2, 1)


def test_every_head_is_drawn_as_a_grid(model):
    swept = sweep_attention(model, PAIRS, model.heads, query="last", key="query-1")
    svg = swept.plot().svg
    assert "Attention from last to query-1" in svg
    assert [head for head in model.heads if f"{head}: " not in svg] == []


def test_heads_that_were_chosen_on_the_pairs_say_so(model):
    chosen = Circuit(["L0H1", "L2H2"], chosen_on=PAIRS[:2])
    swept = sweep_attention(model, PAIRS, chosen, query="last", key=0)
    assert swept["L2H2"]._sample.chosen_on == {"0", "1"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"key": "query-3"}, r"before the start of the clean prompt.*1 more pairs"),
        ({"key": "query-4", "query": "all"}, r"before the start.*2 more pairs"),
        ({"key": "query-1", "pairs": NAMING_QUERY}, "Give that position another name"),
        ({"key": "query", "pairs": PAIRS + NAMING_QUERY}, "Give that position another name"),
        ({"key": [0, 1]}, "not one position"),
        ({"key": "subject"}, 'no position "subject"'),
        ({"heads": ["L0H0", "L1mlp"]}, "Only heads attend, and L1mlp"),
        ({"heads": ["L0H0@1"]}, "position of its own"),
        ({"heads": []}, "No sites"),
        ({"on": "corrupted"}, "no corrupted prompt"),
        ({"on": "both"}, "not a prompt of the pair"),
    ],
)
def test_bad_input_names_the_cause(model, changes, message):
    arguments = {"pairs": PAIRS, "heads": model.heads, "query": "last", "key": 0} | changes
    with pytest.raises(CircuitError, match=message):
        sweep_attention(model, **arguments)
