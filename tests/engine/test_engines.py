"""Every engine against plain hooked forward passes, on the families that are packed."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny import CONFIGS, ENGINES, WORDS, activation, hooked, overwritten, tiny_model

from gps_metrics import (
    AttnOut,
    Head,
    MlpOut,
    Neuron,
    Pair,
    ResidPost,
    attention,
    load_model,
    logit_diff,
    patch,
    sweep,
)

quick = settings(max_examples=20, deadline=None, derandomize=True, database=None)
words = st.lists(st.sampled_from(WORDS[:6]), min_size=1, max_size=5)
layers = st.integers(0, 3)
sites = st.one_of(
    *(st.builds(kind, layers, layers) for kind in (Head, Neuron)),
    *(st.builds(kind, layers) for kind in (ResidPost, AttnOut, MlpOut)),
)
placed = st.builds(lambda site, at: site.at(at), sites, st.sampled_from(["a", "b", "last"]))
groups = st.lists(placed, min_size=1, max_size=3, unique_by=lambda site: site.name).map(tuple)
EVEN = [Pair("w3 w4 w5 w6 w7 w8 w9", "w3 w4 w10 w6 w11 w8 w9", " w1", " w2")]


@st.composite
def pairs(draw):
    """Prompts of any two lengths that start alike, with named positions anywhere in each."""
    start = WORDS[10:14] * draw(st.booleans()) + draw(words)
    prompts = [start + draw(words), start + draw(words)]
    positions = {name: tuple(draw(st.integers(0, len(p) - 1)) for p in prompts) for name in "ab"}
    return Pair(*map(" ".join, prompts), " w1", " w2", positions=positions)


@pytest.fixture(scope="module", params=CONFIGS)
def model(request):
    return tiny_model(request.param)


@pytest.fixture(params=ENGINES)
def engine(request, model):
    return model.with_engine(request.param)


def index_of(pair, site, side):
    return -1 if site.position == "last" else pair.place(site.position, side)


def hooked_scores(model, pair, group, donor, into):
    source, cells = getattr(pair, donor), []
    for site in group:
        values = activation(model, source, site, index_of(pair, site, donor))
        cells.append((site, index_of(pair, site, into), values))
    patched = overwritten(model, getattr(pair, into), cells)
    return hooked(model, pair.clean, []), hooked(model, pair.corrupted, []), patched


def test_generated_patches_equal_hooked_passes(model):
    @quick
    @given(
        st.lists(pairs(), min_size=1, max_size=3),
        st.lists(groups, min_size=1, max_size=3),
        st.permutations(["clean", "corrupted"]),
    )
    def check(batch, patches, sides):
        expected = {g: [hooked_scores(model, pair, g, *sides) for pair in batch] for g in patches}
        for engine in ENGINES:
            swept = sweep(model.with_engine(engine), batch, patches, into=sides[1], unit="logits")
            for group, scores in expected.items():
                found = torch.tensor(list(swept[group].scores.values()))
                assert (found - torch.tensor(scores)).abs().max() < 1e-4, engine

    check()
    assert dict(model.executors) == {"packed": None, "general": None, "reference": None}


def assert_lands(model, site, at, index):
    (pair,) = EVEN
    cells = [(site, index, activation(model, pair.clean, site, index))]
    shift = overwritten(model, pair.corrupted, cells) - hooked(model, pair.corrupted, [])
    assert abs(shift) > 5e-4
    assert patch(model, EVEN, [site], at=at, unit="logits").value == pytest.approx(shift, abs=1e-4)


@pytest.mark.parametrize(("at", "index"), [(4, 4), ("first_difference", 2), ("last-2", 4)])
def test_each_kind_of_position_lands(at, index):
    assert_lands(tiny_model(), ResidPost(1), at, index)


@pytest.mark.parametrize("layer", [0, 1])
def test_attention_equals_the_models_own(engine, layer):
    tokens = engine.tokenizer(EVEN[0].clean, return_tensors="pt").input_ids
    with torch.no_grad():
        pattern = engine.module(tokens, output_attentions=True).attentions[layer][0, 2]
    for key in (1, 5):
        measured = attention(engine, EVEN, Head(layer, 2), query="last", key=key)
        assert measured.value == pytest.approx(float(pattern[-1, key + 1]), abs=1e-5)


def test_a_long_prompt_is_attended_in_tiles(model, monkeypatch):
    monkeypatch.setattr("gps_metrics.engine.executors.packed.tiles._LARGEST", 3)
    monkeypatch.setattr("gps_metrics.engine.executors.packed.tiles._SCORES_AT_ONCE", 4)
    (pair,) = EVEN
    for head, measured in sweep(model, EVEN, model.heads[:8], at=3, unit="logits").items():
        expected = overwritten(
            model, pair.corrupted, [(head, 3, activation(model, pair.clean, head, 3))]
        )
        assert measured.scores["0"].patched == pytest.approx(expected, abs=1e-4)


def test_batching_and_packing_change_nothing(model, monkeypatch):
    batch = [
        Pair(f"w3 w4 w5 {w} w7", f"w3 w4 w9 w9 {w} w8", " w1", " w2") for w in WORDS[10:16] * 2
    ]
    whole = sweep(model, batch, model.heads, at="first_difference", unit="logits")
    monkeypatch.setattr(model.backend.runner.memory, "tokens_at_once", 5)
    split = sweep(model, batch, model.heads, at="first_difference", unit="logits")
    for head in model.heads:
        assert split[head].by_item == pytest.approx(whole[head].by_item, abs=1e-4)


def test_the_reference_engine_shares_the_weights_and_leaves_the_model_as_it_was(model):
    model = load_model(model.module, model.tokenizer)
    before = hooked(model, EVEN[0].clean, [])
    logit_diff(model.with_engine("transformer_lens"), EVEN)
    assert hooked(model, EVEN[0].clean, []) == before
    copied = model.backend.runner.executors.checked("reference", []).bridge.original_model
    # TransformerLens copies a fused query-key-value weight in order to split it.
    unfused = [
        p for n, p in model.module.named_parameters() if "c_attn" not in n and "query_key" not in n
    ]
    assert {p.data_ptr() for p in copied.parameters()} >= {p.data_ptr() for p in unfused}
