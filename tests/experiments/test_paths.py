"""Path patching on every engine, against the method's three hooked passes."""

import sys
from unittest import mock

import pytest
from support.tiny import CONFIGS, ENGINES, activation, hooked, overwritten, tiny_model

from gps_metrics import (
    CircuitError,
    Head,
    Key,
    MlpOut,
    Pair,
    Query,
    ResidPost,
    Value,
    patch,
    path_patch,
    sweep_paths,
)

PAIR = Pair("w3 w4 w5 w6 w7 w8 w9", "w3 w4 w10 w6 w11 w8 w9", " w1", " w2")
EVERY = slice(None)


@pytest.fixture(scope="module", params=CONFIGS)
def model(request):
    return tiny_model(request.param)


@pytest.fixture(scope="module", params=ENGINES)
def engine(request):
    """The laws try such paths on the other families."""
    return tiny_model("gemma3").with_engine(request.param)


def with_head_inputs(model, visit, run):
    """`run()`, while `visit` sees each head's own queries, keys and values,
    a row for each token.
    """
    family = sys.modules[type(model.module.get_decoder()).__module__]
    own = family.eager_attention_forward

    def attend(attention, queries, keys, values, *rest, **options):
        shared = queries.shape[1] // keys.shape[1]
        inputs = [
            queries.clone(),
            keys.repeat_interleave(shared, 1),
            values.repeat_interleave(shared, 1),
        ]
        for kind, tensor in zip((Query, Key, Value), inputs, strict=True):
            for head in range(model.n_heads):
                visit(kind(attention.layer_idx, head), tensor[0, head, 1:])
        with mock.patch.object(attention, "num_key_value_groups", 1, create=True):
            return own(attention, *inputs, *rest, **options)

    with mock.patch.object(family, "eager_attention_forward", attend):
        return run()


def sent(model, sender, index):
    """Every head held at its corrupted output, and then the sender given its clean one."""
    held = []
    visits = [
        (h, EVERY, lambda seen, h=h: held.append((h, EVERY, seen.clone()))) for h in model.heads
    ]
    hooked(model, PAIR.corrupted, visits)
    return [*held, (sender, index, activation(model, PAIR.clean, sender, index))]


@pytest.mark.parametrize(
    "receivers",
    [
        [Query(3, 1)],
        [Key(3, 1)],
        [Value(1, 2)],
        [Query(1, 0), Key(1, 0), Value(1, 1), Value(3, 3), Query(3, 2).at(-1)],
    ],
    ids=str,
)
def test_a_path_to_heads_equals_hooked_passes(model, receivers):
    senders = [Head(0, 1), MlpOut(0)]
    rows = {site.name: EVERY if site.position is None else -1 for site in receivers}

    def by_hand(sender):
        cells, arrived = sent(model, sender, EVERY), {}

        def keep(site, values):
            arrived[site] = values.clone()

        def put(site, values):
            if site.name in rows:
                values[rows[site.name]] = arrived[site][rows[site.name]]

        with_head_inputs(model, keep, lambda: overwritten(model, PAIR.corrupted, cells))
        return with_head_inputs(model, put, lambda: hooked(model, PAIR.corrupted, []))

    expected = list(map(by_hand, senders))
    for engine in map(model.with_engine, ENGINES):
        swept = sweep_paths(engine, [PAIR], senders, to=receivers, at="all", unit="logits").values()
        assert [each.scores["0"].patched for each in swept] == pytest.approx(expected, abs=2e-5)
        assert max(each.largest for each in swept) > 2e-4


def test_a_path_to_the_output_equals_a_hooked_pass(engine):
    senders = [Head(0, 1), Head(1, 2), Head(3, 0), ResidPost(1)]
    for sender, measured in sweep_paths(engine, [PAIR], senders, at="last", unit="logits").items():
        expected = overwritten(engine, PAIR.corrupted, sent(engine, sender, -1))
        assert measured.scores["0"].patched == pytest.approx(expected, abs=1e-4)


def test_an_earlier_token_reaches_the_output_only_through_heads(engine):
    assert path_patch(engine, [PAIR], Head(0, 1), at=4, unit="logits").largest < 1e-5
    assert patch(engine, [PAIR], Head(0, 1), at=4, unit="logits").largest > 5e-4


def test_a_sender_after_some_receivers_reaches_the_others(engine):
    both = sweep_paths(
        engine, [PAIR], [Head(0, 0), Head(2, 0)], to=["L1H1q", "L3H1q"], at="last", unit="logits"
    )
    alone = path_patch(engine, [PAIR], Head(2, 0), to="L3H1q", at="last", unit="logits")
    assert both[Head(2, 0)].value == pytest.approx(alone.value, abs=1e-5)


def test_attention_that_hides_its_inputs_is_refused_and_never_gives_no_effect():
    model = tiny_model("gpt2")
    for block in model.module.transformer.h:
        block.attn.reorder_and_upcast_attn = True
    with pytest.raises(CircuitError, match=r"shows layer \d's Value 0 times"):
        path_patch(model, [PAIR], Head(0, 1), to=Value(2, 1), at="all")
