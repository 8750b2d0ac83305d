"""Which token of the source each token of the target takes, with GPT-2's tokenizer."""

from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from gps_metrics import Pair, Span
from gps_metrics.engine.text import alignment
from gps_metrics.engine.text.alignment import Sources, matching_tokens
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.tokens import Encoder


@pytest.fixture(scope="module", params=[False, True], ids=["no BOS", "BOS"])
def encoder(request):
    return Encoder(AutoTokenizer.from_pretrained("openai-community/gpt2"), request.param, None)


def taken(encoder, target, source, position="all", **positions):
    """The source's tokens, with a bar between each two."""
    item = EncodedPair("0", Pair(target, source, positions=positions), encoder)
    matches = matching_tokens(item.positions("clean"), item.positions("corrupted"), position)
    assert len(matches) == len(item.indices(position, "clean"))
    return "|".join(encoder.decode((item.prompt("corrupted")[i],)).strip() for i in matches)


@pytest.mark.parametrize(
    ("target", "source", "expected"),
    [
        ("a b c d", "x a b c", "x|a|b|c"),  # equally long, so index by index
        (
            "capital of the United Kingdom is",
            "capital of Japan is",
            "capital|of|Japan|Japan|Japan|is",
        ),
        ("capital of Japan is", "capital of the United Kingdom is", "capital|of|Kingdom|is"),
        ("was over the crowd", "was over, the crowd", "was|over|the|crowd"),
        ("was over, the crowd", "was over the crowd", "was|over|over|the|crowd"),
        ("so then we left", "we left", "we|we|we|left"),
        ("we left early", "we left", "we|we|left"),  # the last tokens match before equal ones do
        # Swapped names are patched, though each is in both prompts. A first "Zelda" is split.
        ("Zelda and Tom met", "Tom and Zelda met", "Tom|Tom|and|Zelda|met"),
        ("Tom and Zelda met", "Zelda and Tom met", "lda|and|Tom|met"),
        # Also beside an added word.
        (
            "So Mary and John got a car",
            "So John and Mary got a big car",
            "So|John|and|Mary|got|a|car",
        ),
        ("So Mary and John left", "So old John and Mary left", "So|John|and|Mary|left"),
    ],
)
def test_prompts_are_aligned_by_the_rule(encoder, target, source, expected):
    assert taken(encoder, target, source) == expected


def test_a_named_position_matches_before_equal_words_do(encoder):
    prompts = "the old man the boat", "the old people sail the old boat"
    assert taken(encoder, *prompts, verb=("man", "people")) == "the|old|people|the|boat"
    assert taken(encoder, *prompts, verb=("man", "sail")) == "the|old|sail|the|boat"


def test_names_that_change_places_still_match_and_leave_the_rest_in_order(encoder):
    prompts = "So Mary and John went out", "Zelda John and Mary went out"
    assert taken(encoder, *prompts, IO="Mary", S="John") == "lda|Mary|and|John|went|out"


def test_a_position_that_one_prompt_lacks_is_no_anchor(encoder):
    comma = (Span(8, 9), Span(8, 8))
    assert taken(encoder, "was over, we left", "was over we left", comma=comma, word="none") == (
        "was|over|over|we|left"
    )


def test_all_of_a_position_is_every_token_of_its_words(encoder):
    prompts, city = ("in New York City now", "in San Jose now"), ("New York City", "San Jose")
    assert taken(encoder, *prompts, "city", city=city) == "Jose"
    assert taken(encoder, *prompts, "all of city", city=city) == "San|San|Jose"


def test_any_two_prompts_are_aligned_within_the_source_and_end_together(encoder):
    texts = st.text("ab é,\n猫", min_size=1, max_size=12)

    @settings(max_examples=200, deadline=None, derandomize=True, database=None)
    @given(texts, texts, st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3)), max_size=2))
    def check(target, source, indices):
        positions = {f"name {number}": both for number, both in enumerate(indices)}
        item = EncodedPair("0", Pair(target, source, positions=positions), encoder)
        matches = matching_tokens(item.positions("clean"), item.positions("corrupted"), "all")
        offered = item.indices("all", "corrupted")
        assert len(matches) == len(item.indices("all", "clean"))
        assert set(matches) <= set(offered)
        assert matches[-1] == offered[-1]

    check()


def test_sources_are_aligned_together_as_each_is_alone_and_templates_share_the_work(
    encoder, monkeypatch
):
    templates = "So {} and {} left", "When {} met old {}, we left", "{}s saw {}"
    names = permutations(["Tom", "Mary", "Zelda", "Bartholomew", "Kate", "Priyanka"], 2)
    pairs = [
        Pair(text := template.format(*both), positions={"start": Span(1, text.index(" ", 3) - 1)})
        for both in names
        for template in templates
    ]
    prompts = [EncodedPair("0", pair, encoder).positions("clean") for pair in pairs]
    alone = [[matching_tokens(target, each, "all") for each in prompts] for target in prompts[:9]]

    blocks, calls = alignment._blocks, []
    monkeypatch.setattr(alignment, "_blocks", lambda *args: calls.append(args) or blocks(*args))
    sources = Sources(prompts, "all")
    assert [sources.matching(target).tolist() for target in prompts][:9] == alone
    assert len(calls) < len(prompts) ** 2 / 20
