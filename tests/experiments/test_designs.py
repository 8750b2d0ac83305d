"""A row for each item and condition: contrasts, pairs for a patch, frames and plots."""

import random
from dataclasses import replace

import pandas as pd
import pytest
from scipy import stats
from support.tiny import tiny_model

from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Pair,
    ResidPost,
    load_pairs,
    patch,
    surprisal,
    surprisal_of,
)

AMBIGUITY, LENGTH = ("ambiguous", "control"), ("long", "short")
DESIGN = {"columns": {"clean": "sentence"}, "item": "item", "factors": ["ambiguity", "length"]}


def table(seed=None):
    rows = [
        {
            "item": item,
            "ambiguity": ambiguity,
            "length": length,
            "sentence": f"w{item + 10} {cue} {filler}w{item + 20} w9",
            "position:critical": f"w{item + 20}",
            "verb_class": item % 4,
        }
        for item in range(1, 9)
        for ambiguity, cue in zip(AMBIGUITY, ["w4", "w5"], strict=True)
        for length, filler in zip(LENGTH, ["w6 w7 ", ""], strict=True)
    ]
    if seed is not None:
        random.Random(seed).shuffle(rows)
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def bits(model):
    return surprisal(model, load_pairs(table(seed=1), **DESIGN), of="critical")


@pytest.fixture(scope="module")
def wide(model):
    """An item to a row and a condition to a column, measured without any design."""
    rows = table()
    pairs = [Pair(row[3], positions={"critical": row[4]}) for row in rows.to_numpy()]
    rows["bits"] = list(surprisal(model, pairs, of="critical").by_item.values())
    return rows.pivot(index="item", columns=["ambiguity", "length"], values="bits")


def assert_is_the_paired_t(measured, differences):
    assert measured.by_item == pytest.approx(differences.rename(str).to_dict(), abs=1e-4)
    expected = stats.ttest_1samp(differences, 0).confidence_interval()
    assert measured.interval == pytest.approx(tuple(expected), abs=1e-4)


def test_contrasts_of_shuffled_rows_are_paired_by_item(bits, wide):
    effect = wide["ambiguous"] - wide["control"]
    assert_is_the_paired_t(bits.contrast(ambiguity=AMBIGUITY), effect.mean(axis=1))
    assert_is_the_paired_t(bits.contrast(ambiguity=AMBIGUITY, length="long"), effect["long"])
    assert_is_the_paired_t(bits.contrast(Ambiguity=AMBIGUITY[::-1]), -effect.mean(axis=1))
    assert_is_the_paired_t(bits.contrast(ambiguity="control"), wide["control"].mean(axis=1))
    interaction = bits.contrast(ambiguity=AMBIGUITY, length=LENGTH)
    assert_is_the_paired_t(interaction, effect["long"] - effect["short"])
    assert "the interaction (ambiguous less control) by (long less short)" in interaction.method


def test_the_rows_of_an_item_are_not_independent(bits, wide):
    expected = stats.ttest_1samp(wide.mean(axis=1), 0).confidence_interval()
    assert bits.interval == pytest.approx(tuple(expected), abs=1e-4)


def test_a_contrast_can_be_grouped_further(bits, wide):
    effect = (wide["ambiguous"] - wide["control"]).mean(axis=1)
    expected = stats.ttest_1samp(effect.groupby(effect.index % 4).mean(), 0).confidence_interval()
    for grouped in (
        bits.contrast(ambiguity=AMBIGUITY).by("verb_class"),
        bits.by("verb_class").contrast(ambiguity=AMBIGUITY),
        bits.by({item: item % 4 for item in range(1, 9)}).contrast(ambiguity=AMBIGUITY),
    ):
        assert grouped.interval == pytest.approx(tuple(expected), abs=1e-4)


def test_a_difference_of_two_conditions_is_paired_by_item(model, bits):
    rows = load_pairs(table(seed=2), **DESIGN)
    one, other = (
        surprisal(model, [row for row in rows if row.ambiguity == level], of="critical")
        for level in AMBIGUITY
    )
    expected = bits.contrast(ambiguity=AMBIGUITY)
    assert (one - other).interval == pytest.approx(expected.interval, abs=1e-4)
    assert (one - other).contrast(length=LENGTH).by_item == pytest.approx(
        bits.contrast(ambiguity=AMBIGUITY, length=LENGTH).by_item, abs=1e-4
    )
    assert "ambiguity" not in (one - other).to_frame()


def test_the_factors_order_does_not_change_which_rows_meet(model):
    rows = table().assign(a=[0, 0, 1, 1] * 8, b=[0, 1] * 16)
    one, other = (load_pairs(rows, **DESIGN | {"factors": list(order)}) for order in ("ab", "ba"))
    assert (surprisal(model, one) - surprisal(model, other)).largest < 1e-4
    with pytest.raises(CircuitError, match=r"different factors \(b; a\)"):
        surprisal(model, one.pairs(a=0)) - surprisal(model, one.pairs(b=0))


def test_rows_stay_in_their_design_when_they_are_sliced_or_replaced(model, bits):
    design = load_pairs(table(), **DESIGN)
    assert len(design[:8].pairs(length=LENGTH)) == 4
    renamed = surprisal(model, [replace(row, id=None) for row in design], of="critical")
    assert renamed.interval == pytest.approx(bits.interval, abs=1e-4)


def test_without_a_design_items_in_another_order_are_paired_by_item(model):
    def difference(rows):
        pairs = load_pairs(rows[rows.length == "long"], columns={"clean": "sentence"})
        one, other = ([pair for pair in pairs if pair.ambiguity == level] for level in AMBIGUITY)
        return surprisal(model, one) - surprisal(model, other)

    assert difference(table(seed=1)).interval == pytest.approx(
        difference(table()).interval, abs=1e-4
    )


def changed(row, **cells):
    rows = table()
    rows.loc[row, list(cells)] = list(cells.values())
    return rows


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (table().drop(9), {}, 'item "3" has no row for ambiguity=ambiguous, length=short'),
        (changed(9, length="long"), {}, 'item "3" has the rows 9, 10 for ambiguity=ambiguous'),
        (changed(9, length="Short"), {}, 'row 10: item "3" has length=Short, as only 1 of 8'),
        (changed(9, length=None), {}, "row 10: length is empty"),
        (table(), {"factors": "ambiguity"}, 'item "1" has the rows 1, 2 .* to factors='),
        (table(), {"factors": ["ambiguity", "length", "verb_class"]}, "one level of verb_class"),
        (table(), {"factors": ["cue"]}, "lacks cue"),
        (table(), {"item": None}, "factors= is given without item="),
        (table().assign(split=["dev", "test"] * 16), {"split": "dev"}, '"1" is only partly in'),
    ],
)
def test_a_design_with_a_fault_names_the_item(rows, options, message):
    with pytest.raises(CircuitError, match=message):
        load_pairs(rows, **DESIGN | options)


def test_the_item_may_be_called_id_and_a_factor_ambiguous():
    rows = table().rename(columns={"item": "id", "ambiguity": "unambiguous"})
    design = load_pairs(rows, **DESIGN | {"item": "id", "factors": ["unambiguous", "length"]})
    assert (design[0].id, design[0].corrupted) == ("1/long/ambiguous", None)
    assert design.factors == {"unambiguous": list(AMBIGUITY), "length": list(LENGTH)}


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ({}, "No factor is named"),
        ({"cue": "a"}, '"cue" is not a factor'),
        ({"length": ("long", "brief")}, 'no level "brief".* long, short'),
        ({"length": ("long", "long")}, "two that differ"),
    ],
)
def test_a_contrast_that_cannot_be_meant_is_refused(bits, levels, message):
    with pytest.raises(CircuitError, match=message):
        bits.contrast(**levels)


def test_a_contrast_needs_whole_items_of_a_design(model):
    with pytest.raises(CircuitError, match='"1" is missing in ambiguity=ambiguous, length=long'):
        surprisal(model, load_pairs(table(), **DESIGN)[1:]).contrast(ambiguity=AMBIGUITY)
    with pytest.raises(CircuitError, match=r"no factors.*item="):
        surprisal(model, ["w3 w4"]).contrast(ambiguity=AMBIGUITY)


def test_two_conditions_serve_as_pairs(model, bits):
    design = load_pairs(table(seed=3), **DESIGN)
    pairs = design.pairs(ambiguity=AMBIGUITY)
    one = next(pair for pair in pairs if pair.id == "2/short")
    assert (one.clean, one.corrupted, one.verb_class) == ("w12 w4 w22 w9", "w12 w5 w22 w9", 2)
    last_layer, metric = ResidPost(model.n_layers - 1), surprisal_of("critical")
    patched = patch(model, pairs, last_layer, at="before critical", metric=metric, unit="raw")
    assert "from ambiguous into control" in patched.method
    assert patched.contrast(length=LENGTH).by_item == pytest.approx(
        bits.contrast(ambiguity=AMBIGUITY, length=LENGTH).by_item, abs=1e-4
    )
    lengths = design.pairs(length=LENGTH, ambiguity="control")
    assert sorted(pair.id for pair in lengths) == list("12345678")
    assert surprisal(model, lengths, of="critical", on="corrupted").by_item == pytest.approx(
        bits.contrast(length="short", ambiguity="control").by_item, abs=1e-4
    )


def test_a_contrast_of_shares_has_the_interval_of_its_ratio(bits):
    whole = bits * 0.5 + 3
    share = bits.share_of(whole).contrast(ambiguity=AMBIGUITY)
    mean_whole = (whole.contrast(length="long") + whole.contrast(length="short")) / 2
    expected = bits.contrast(ambiguity=AMBIGUITY).share_of(mean_whole)
    assert (share.value, *share.interval) == pytest.approx((expected.value, *expected.interval))


def test_a_contrast_of_counts_stays_within_its_limits(bits):
    difference = bits.count(lambda x: x > 0).share.contrast(ambiguity=AMBIGUITY)
    assert -1 < difference.interval[0] < difference.value == 0 < difference.interval[1] < 1


def test_a_frame_has_the_users_item_and_columns(bits, wide):
    frame = bits.to_frame()
    assert list(frame) == [
        *["item", "ambiguity", "length", "value"],
        *["sentence", "position:critical", "verb_class"],
    ]
    for row in frame.itertuples():
        expected = wide.loc[int(row.item), (row.ambiguity, row.length)]
        assert row.value == pytest.approx(expected, abs=1e-4)
        assert row.sentence.startswith(f"w{int(row.item) + 10} ")
    assert list(bits.contrast(length=LENGTH).to_frame()) == [
        *["item", "value", "position:critical", "verb_class"]
    ]


def test_no_column_is_lost_to_a_name_that_the_frame_uses(model):
    pairs = load_pairs(table().assign(value="mine"), columns={"clean": "sentence"})
    with pytest.warns(CircuitWarning, match='your own is "item_input"'):
        frame = surprisal(model, pairs).to_frame()
    assert frame.loc[5, ["item", "item_input", "value_input"]].tolist() == ["5", 2, "mine"]


def test_the_plot_of_a_design_has_each_conditions_mean(bits, wide):
    svg = bits.plot().svg
    for (ambiguity, length), mean in wide.mean().items():
        assert f"{ambiguity}, {length}: {mean:.2f}" in svg
    assert "averaged over ambiguity" in bits.plot("length").svg
    with pytest.raises(CircuitError, match='"cue" is not a factor'):
        bits.plot("cue")
