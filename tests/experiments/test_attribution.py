"""Estimates from gradients, screened sweeps, and the sites and paths that they serve."""

import pytest
import torch
from support.tiny import ENGINES, activation, hooked, overwritten, tiny_model

from gps_metrics import (
    AttnOut,
    CircuitError,
    Direction,
    Head,
    Measurement,
    MlpIn,
    MlpOut,
    Neuron,
    Pair,
    ResidPost,
    Sweep,
    attribute,
    kl_from_clean,
    mean_of,
    patch,
    path_patch,
    prob_diff,
    surprisal_of,
    sweep,
)
from gps_metrics.experiments import attribution, screening

PAIR = Pair("w3 w4 w5 w6 w7", "w3 w9 w5 w6 w7", " w1", " w2", positions={"end": "w6 w7"})
PAIRS = [PAIR, Pair("w8 w4 w6 w7", "w10 w11 w9 w6 w7", " w1 w5", " w2", positions={"end": "w6 w7"})]
RAW = {"unit": "raw"}


def vectors(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize("engine", ["fast", "general"])
@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_an_estimate_is_the_slope_toward_the_source(engine, family):
    model = tiny_model(family).with_engine(engine)
    sites = [Head(0, 1), Head(1, 2), MlpOut(1), Neuron(2, 5), AttnOut(2), ResidPost(0)]
    estimates = attribute(model, [PAIR], sites, at=2, **RAW)
    for site in sites:
        source, target = (activation(model, text, site, 2) for text in (PAIR.clean, PAIR.corrupted))
        up, down = (
            overwritten(model, PAIR.corrupted, [(site, 2, target + step * (source - target))])
            for step in (0.02, -0.02)
        )
        assert estimates[site].value == pytest.approx((up - down) / 0.04, rel=0.02, abs=1e-4)
    assert abs(estimates[ResidPost(0)].value) > 0.01
    assert list(model.executors) == ["packed" if engine == "fast" else "general"]


@pytest.mark.parametrize("metric", [None, prob_diff, kl_from_clean, surprisal_of("end")])
def test_integrated_estimates_of_a_whole_layer_come_to_its_effect(metric):
    model = tiny_model("llama")
    sites = [ResidPost(0), tuple(Head(1, head) for head in range(4)), MlpIn(1)]
    options = {"at": "before end", "metric": metric, **RAW}
    exact = sweep(model, PAIRS, sites, **options)
    for key, estimate in attribute(model, PAIRS, sites, steps=16, **options).items():
        assert estimate.by_item == pytest.approx(exact[key].by_item, abs=0.01 * exact[key].largest)
        assert exact[key].largest > 0


def test_gradients_are_taken_a_few_tokens_at_a_time(monkeypatch):
    model, pairs = (
        tiny_model(),
        [Pair(f"w{n} w4 w5", "w3 w4 w5", " w1", " w2") for n in range(5, 25)],
    )
    at_once = attribute(model, pairs, model.heads, at="all", **RAW)
    sizes, effects = [], attribution._Estimator._effects
    monkeypatch.setattr("gps_metrics.engine.memory._TOKENS_WITH_GRADIENTS", 7)
    monkeypatch.setattr(
        attribution._Estimator,
        "_effects",
        lambda self, runs, targets: sizes.append(len(targets)) or effects(self, runs, targets),
    )
    in_pairs = attribute(model, pairs, model.heads, at="all", **RAW)
    assert max(sizes) == 2
    assert in_pairs["L1H1"].by_item == pytest.approx(at_once["L1H1"].by_item, abs=1e-5)


@pytest.mark.parametrize(
    "metric",
    [lambda p: p.logits[3].item(), lambda p: p.logits.argmax() == 3, lambda p: p.logits.numpy()[3]],
)
def test_a_metric_without_a_gradient_is_refused(metric):
    with pytest.raises(CircuitError, match="has no gradient"):
        attribute(tiny_model(), [PAIR], ["L1H1"], at="last", metric=metric, **RAW)


def test_an_estimate_stays_marked_as_one():
    model = tiny_model()
    estimate = attribute(model, PAIRS, model.layers, at="last", **RAW)["L2resid"]
    exact = patch(model, PAIRS, "L2resid", at="last", **RAW)
    derived = [estimate, -estimate, exact - estimate, mean_of([exact, estimate])]
    assert all(repr(each).startswith("<Estimate") for each in derived)
    assert estimate.count(lambda value: value > 0).estimated
    assert "(estimate)" in estimate._repr_html_()
    assert "(estimate)" in estimate.plot().svg
    assert not exact.estimated


@pytest.mark.parametrize("family", ["llama", "gemma3"])
def test_a_screened_sweep_gives_the_full_sweeps_leaders(family):
    model = tiny_model(family)
    sites = [head.at(at) for head in model.heads for at in ("last", "before end", "end-1")]
    full, screened = (sweep(model, PAIRS, sites, top=top, **RAW) for top in (None, 3))
    assert list(screened) == list(full.top(3))
    for site, measured in screened.items():
        assert measured.by_item == pytest.approx(full[site].by_item, abs=1e-5)
        assert not measured.estimated
        assert "48 of 48" not in measured.method


def test_screening_widens_where_the_estimates_are_seen_to_be_poor(monkeypatch):
    model = tiny_model()
    full = sweep(model, PAIRS, model.heads, at="last", **RAW)
    order = list(full.top())[::-1]  # the worst ranking that there is

    def misleading(*_):
        return [Measurement({"0": 1e-9 / (1 + order.index(head))}) for head in model.heads]

    monkeypatch.setattr(screening, "estimate_each", misleading)
    assert list(sweep(model, PAIRS, model.heads, at="last", top=2, **RAW)) == list(full.top(2))
    with pytest.raises(CircuitError, match="top=17, and there are 16 sites"):
        sweep(model, PAIRS, model.heads, at="last", top=17)


def test_the_estimates_of_a_basis_add_up_to_the_sites():
    model, site = tiny_model(), Head(1, 2)
    axes = [Direction(site, axis) for axis in torch.linalg.qr(vectors(12, 12)).Q]
    estimates = attribute(model, [PAIR], [site, *axes], at=2, **RAW)
    total = sum(estimates[axis].value for axis in axes)
    assert total == pytest.approx(estimates[site].value, rel=1e-3)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [Direction("L1resid", vectors(31))], "has 31 numbers, and L1resid has 32"),
        (lambda: [Direction("L1resid", [0.0] * 32)], "all zeros"),
        (lambda: [Direction("L1resid", each) for each in vectors(2, 32)], "rows of one Direction"),
    ],
)
def test_a_bad_direction_is_refused(make, message):
    with pytest.raises(CircuitError, match=message):
        patch(tiny_model(), [PAIR], make(), at=2)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("sender", [Head(1, 2), MlpOut(1), Neuron(1, 5)])
def test_a_direct_path_to_the_output_adds_the_senders_change_to_the_last_layer(engine, sender):
    model = tiny_model("llama").with_engine(engine)
    writer = AttnOut(1) if isinstance(sender, Head) else MlpOut(1)
    source, seen = activation(model, PAIR.clean, sender, 4), []
    hooked(
        model,
        PAIR.corrupted,
        [(sender, 4, lambda x: x.copy_(source)), (writer, 4, lambda x: seen.append(x.clone()))],
    )
    change = seen[0] - activation(model, PAIR.corrupted, writer, 4)
    patched = hooked(model, PAIR.corrupted, [(ResidPost(3), 4, lambda x: x.add_(change))])
    shift = patched - hooked(model, PAIR.corrupted, [])
    assert abs(shift) > 1e-4
    found = path_patch(model, [PAIR], sender, at="last", direct=True, **RAW)
    assert found.value == pytest.approx(shift, abs=2e-5)


@pytest.mark.parametrize("direct", [False, True])
def test_the_engines_agree_on_paths_to_mlps(direct):
    options = {"to": [MlpIn(1), MlpIn(3)], "at": "last", "direct": direct, **RAW}
    models = [tiny_model("gemma3").with_engine(engine) for engine in ENGINES]
    found = [path_patch(model, PAIRS, Head(1, 0), **options).value for model in models]
    assert abs(found[0]) > 1e-4
    assert found == pytest.approx([found[0]] * 3, abs=2e-5)
    assert list(models[0].executors) == ["packed"]


def test_a_sweep_is_a_dict_that_a_notebook_can_use(tmp_path):
    model = tiny_model()
    swept = sweep(model, PAIRS, model.heads, at="last", **RAW)
    assert isinstance(swept, Sweep)
    assert swept == dict(swept)
    assert swept["L2H1"] is swept[Head(2, 1)] is swept.get("L2H1")
    with pytest.raises(KeyError, match="L9H9 names 0"):
        swept["L9H9"]
    sizes = [abs(each.value) for each in swept.top(3).values()]
    assert sizes == sorted((abs(each.value) for each in swept.values()), reverse=True)[:3]
    assert swept.to_frame().set_index("site").loc["L2H1", "value"] == swept["L2H1"].value
    assert "L2H1" in swept.plot().svg
    leader = str(next(iter(swept.top(1))))
    assert leader in swept.top(3).plot().svg
    assert leader in swept._repr_html_()
    swept.plot().save(tmp_path / "heads.png")
    assert (tmp_path / "heads.png").read_bytes().startswith(b"\x89PNG")
    assert "<b>" not in Measurement({"a": 1}, method="<b>")._repr_html_()


def test_a_tuple_across_layers_counts_nothing_twice():
    model, both = tiny_model(), ("L0resid", "L2mlp")
    pairs = [Pair("w3 w4 w5", "w3 w6 w5", " w1", " w2")]
    estimates = attribute(model, pairs, [both, "L0resid"], at="all", unit="raw", steps=16)
    exact = patch(model, pairs, both, at="all", unit="raw").value
    assert [each.value for each in estimates.values()] == pytest.approx([exact] * 2, abs=0.01)
