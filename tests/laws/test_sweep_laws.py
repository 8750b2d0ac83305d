"""Law 5: a sweep plans a layer's sites together, and each row is what its site gives alone."""

from unittest import mock

from drawing import PLAIN_VALUES, POSITIONS, cases, examples
from hypothesis import given, note
from subjects import draw_receivers, draw_site
from support.reference import HEADS, LAYERS
from test_laws import SIDES, WITH_GRADIENTS, assert_agree, lawfully

import gps_metrics as gps


def draw_siblings(case, draw, n_layers=LAYERS):
    """Some heads and neurons of two layers, and one more site, in any order."""
    sites = [
        site
        for layer in draw.sample(range(n_layers), 2)
        for site in [
            *(gps.Head(layer, n) for n in draw.sample(range(HEADS), draw.randint(2, HEADS))),
            *(gps.Neuron(layer, n) for n in draw.sample(range(16), draw.choice([0, 2]))),
        ]
    ]
    other = draw_site(case.family, draw).ours
    sites = list(dict.fromkeys([*sites, *([other] if other.layer < n_layers else [])]))
    return draw.sample(sites, len(sites))


def assert_rows_agree(case, draw, sweep, alone, sites, **options):
    """Small packs make a layer's runs straddle several."""
    options |= {"at": draw.choice(POSITIONS), "metric": case.metric}
    tokens_at_once = draw.choice([3, 7, 512])
    note(f"{sites} {options} in packs of {tokens_at_once}")
    with lawfully(case):
        with mock.patch.object(case.model.backend.runner.memory, "tokens_at_once", tokens_at_once):
            swept = case.call(sweep, case.pairs, sites, **options)
        for site in draw.sample(sites, 4):
            expected = alone(case, site, options)
            assert_agree(case, swept[site].by_item.values(), expected.by_item.values())
            assert (swept[site].method, swept[site].unit) == (expected.method, expected.unit)


def calling(experiment):
    return lambda case, site, options: case.call(experiment, case.pairs, site, **options)


@examples(25)
@given(cases())
def test_a_row_of_a_sweep_is_its_patch(case):
    draw = case.random("sweep")
    options = {"into": draw.choice(SIDES), "unit": "raw"}
    options |= {"source": case.other_model} if draw.random() < 0.3 else {}
    sites = draw_siblings(case, draw)
    assert_rows_agree(case, draw, gps.sweep, calling(gps.patch), sites, **options)


@examples(25)
@given(cases())
def test_a_row_of_a_sweep_of_ablations_is_its_ablation(case):
    draw = case.random("ablations")
    to = draw.choice(
        [*PLAIN_VALUES, gps.MeanBy("group"), gps.Noise(0.3), lambda x: x.cumsum(1) - 1]
    )
    sites = draw_siblings(case, draw)
    assert_rows_agree(case, draw, gps.sweep_ablations, calling(gps.ablate), sites, to=to)


@examples(25)
@given(cases())
def test_a_row_of_a_sweep_of_paths_is_its_path(case):
    draw = case.random("paths")
    receivers = [] if case.family == "bloom" else draw_receivers(LAYERS - 1, draw)
    to = draw.choice(["output", *(each.name for each in receivers)])
    options = {"to": to, "direct": draw.random() < 0.4, "into": draw.choice(SIDES), "unit": "raw"}
    sites = draw_siblings(case, draw, LAYERS - 1)
    assert_rows_agree(case, draw, gps.sweep_paths, calling(gps.path_patch), sites, **options)


@examples(15)
@given(cases(**WITH_GRADIENTS, metric_name=["logit difference", "longer answers"]))
def test_an_estimate_does_not_depend_on_the_other_sites(case):
    def alone(case, site, options):
        return case.call(gps.attribute, case.pairs, [site], **options)[site]

    draw = case.random("estimates")
    assert_rows_agree(case, draw, gps.attribute, alone, draw_siblings(case, draw), unit="raw")
