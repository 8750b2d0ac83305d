"""Features as sites. tests/laws holds single ones to the reference, in every experiment."""

import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.tiny import ENGINES, hooked, tiny_model

from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Direction,
    Feature,
    Head,
    Pair,
    ResidPost,
    ablate,
    activations,
    attribute,
    direct_effects,
    load_sae,
    logit_diff,
    patch,
    site_means,
)
from gps_metrics.engine.request import Whole
from gps_metrics.engine.saes.autoencoders import StoredSae
from gps_metrics.engine.saes.reconstruction import warn_of_poor_reconstruction
from gps_metrics.verdicts.baselines.files import to_plain

pytestmark = pytest.mark.filterwarnings("ignore:.*reconstructs")
SITE = ResidPost(1)
PAIRS = [Pair("w3 w4 w5 w6", "w3 w7 w8 w9", " w1", " w2"), Pair("w5 w9", "w8 w4", " w1", " w2")]
SAES = Path(__file__).parents[1] / "support" / "saes"


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def sae():
    return load_sae(SAES / "sparsify" / "layers.1")


class Exact:
    """Each number's positive and negative part, which leave no error."""

    def encode(self, rows):
        return torch.cat([rows, -rows], dim=-1).relu()

    def decode(self, features):
        return features[..., :32] - features[..., 32:]


def active_in(model, sae, pair):
    (features,) = activations(model, [pair], Feature(sae), at="last")[Feature(sae)]
    return features.nonzero()[:, 0].tolist()


@pytest.mark.parametrize("engine", ENGINES)
def test_an_inactive_feature_has_no_effect_though_its_decoders_row_has(model, sae, engine):
    model = model.with_engine(engine)
    number = min(set(range(12)) - set(active_in(model, sae, PAIRS[0])))
    assert ablate(model, PAIRS[:1], Feature(sae, number), at="last").largest < 1e-5
    row = sae.decoded_change(torch.zeros(1, 32), torch.zeros(1, 12), torch.eye(12)[number][None])
    assert ablate(model, PAIRS[:1], Direction(SITE, row), at="last").largest > 1e-3


@pytest.mark.parametrize("engine", ENGINES)
def test_several_features_are_set_from_one_encoding_in_any_order(model, sae, engine):
    """Under top-k, to ablate one and encode again would let another in."""
    first, second = active_in(model, sae, PAIRS[0])[:2]

    def by_hand(stream):
        old = sae.encode(stream)
        new = old.clone()
        new[:, first], new[-1, second] = 0, 0
        stream += sae.decoded_change(stream, old, new)

    expected = hooked(model, PAIRS[0].clean, [(SITE, slice(None), by_hand)])
    model, sites = model.with_engine(engine), [Feature(sae, first), Feature(sae, second).at("last")]
    for order in (sites, sites[::-1]):
        ablated = ablate(model, PAIRS[:1], order, at="all").scores["0"].patched
        edited = logit_diff(model.with_edits(dict.fromkeys(order, "zero")), PAIRS[:1]).value
        assert (ablated, edited) == pytest.approx((expected, expected), abs=1e-4)


def test_all_features_are_the_site_less_the_error(model, sae):
    options = {"at": "all", "unit": "raw"}
    of_site, exact = patch(model, PAIRS, SITE, **options), load_sae(Exact(), SITE)
    assert (patch(model, PAIRS, Feature(exact), **options) - of_site).largest < 1e-4
    together = patch(model, PAIRS, Feature(sae), **options)
    assert (patch(model, PAIRS, sae.features, **options) - together).largest < 1e-4
    assert (together - of_site).largest > 0.01
    of_features = sum(direct_effects(model, PAIRS, exact.features).values())
    assert (of_features - direct_effects(model, PAIRS, [SITE])[SITE]).largest < 1e-4


def test_attribution_encodes_no_more_often_for_every_feature_than_for_one(model, sae, monkeypatch):
    calls, encode = [], StoredSae.encode
    monkeypatch.setattr(StoredSae, "encode", lambda *args: calls.append(1) or encode(*args))

    def estimates(sites):
        calls.clear()
        return attribute(model, PAIRS, sites, at="all", unit="raw"), len(calls)

    estimates(sae.features[:1])  # with the checks
    (each, n_for_all), (whole, n_for_one) = estimates(sae.features), estimates([Feature(sae)])
    assert n_for_all == n_for_one
    assert (sum(each.values()) - whole[Feature(sae)]).largest < 1e-4


def test_a_mean_is_of_the_features_and_not_of_the_site(model, sae):
    site = Feature(sae).at("last")
    both = [activations(model, PAIRS, site, on=on)[site] for on in ("clean", "corrupted")]
    torch.testing.assert_close(site_means(model, PAIRS, site)[site][0], torch.cat(both).mean(0))


def test_one_of_all_heads_together_takes_their_outputs():
    model, sae = tiny_model("gpt2"), load_sae(Exact(), Whole(1, Head))
    expected = patch(model, PAIRS, "L1attn", at="last", unit="raw")
    assert (patch(model, PAIRS, Feature(sae), at="last", unit="raw") - expected).largest < 1e-4


@pytest.mark.parametrize("edited", [False, True])
def test_a_poor_reconstruction_gets_one_warning_and_a_good_one_none(model, edited):
    def use(sae):
        if edited:
            return logit_diff(model.with_edits({Feature(sae, 0): "zero"}), PAIRS)
        return ablate(model, PAIRS, Feature(sae, 0), at="last")

    poor = load_sae(SAES / "sae_lens" / "standard")
    with pytest.warns(CircuitWarning, match=r"reconstructs L1resid of \w+ badly.* \d+% of their"):
        use(poor)
    with warnings.catch_warnings(action="error", category=CircuitWarning):
        use(poor)
        use(load_sae(Exact(), SITE))


def test_one_huge_token_that_is_reconstructed_does_not_hide_that_no_other_is():
    only_first_dimension = SimpleNamespace(
        encode=lambda rows: rows[:, :1], decode=lambda features: features @ torch.eye(1, 32)
    )
    rows = torch.randn(20, 32, generator=torch.Generator().manual_seed(0))
    rows[5, 0] = 100
    with pytest.warns(CircuitWarning, match="badly"):
        warn_of_poor_reconstruction(load_sae(only_first_dimension, SITE), [rows], "a model")


class OfTheBatch(Exact):
    def encode(self, rows):
        return super().encode(rows - rows.mean(0))


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        (lambda sae: Feature(sae, 12), "features 0-11"),
        (lambda sae: Feature(sae, -1), "features 0-11"),
        (lambda sae: Feature(sae, [1, 2]), "not a feature's number"),
        (lambda sae: Feature(Exact(), 1), "what load_sae"),
        (lambda sae: [Feature(sae), Feature(sae, 1)], "they overlap"),
        (lambda sae: [Feature(sae, 1), Direction(SITE, torch.ones(32))], "overlap"),
        (lambda sae: Feature(load_sae(OfTheBatch(), SITE), 1), "other features alone"),
        (lambda sae: Feature(load_sae(Exact(), "L1mlp_hidden"), 1), "fails on L1mlp_hidden"),
        (lambda sae: load_sae(Exact()), "Pass site="),
        (lambda sae: load_sae(Exact(), SITE).features, "no W_dec"),
        (lambda sae: to_plain(Feature(sae, 1)), "keep their numbers"),
    ],
)
def test_a_misuse_is_refused(model, sae, sites, message):
    with pytest.raises(CircuitError, match=message):
        ablate(model, PAIRS, sites(sae), at="last")


def test_another_width_is_refused(sae):
    with pytest.raises(CircuitError, match="encodes 32 numbers, and L1resid has 16"):
        ablate(tiny_model("llama", hidden_size=16), PAIRS, Feature(sae, 1), at="last")


def test_one_feature_is_kept_among_listed_ones(model, sae):
    kept, *others = sae.features
    found = ablate(model, PAIRS, sae.features, at="last", keep=kept)
    assert (found - ablate(model, PAIRS, others, at="last")).largest < 1e-5
    with pytest.raises(CircuitError, match=r"Ablate sae\.features instead"):
        ablate(model, PAIRS, Feature(sae), at="last", keep=kept)


@pytest.mark.parametrize("steps", [1, 2])
def test_an_objects_weights_may_ask_for_gradients(model, steps):
    width = model.module.config.hidden_size
    own = SimpleNamespace(encode=torch.nn.Linear(width, 4), decode=torch.nn.Linear(4, width))

    def estimates():
        sae = load_sae(own, SITE)
        swept = attribute(model, PAIRS, [Feature(sae, n) for n in range(4)], at="last", **options)
        return [each.value for each in swept.values()]

    options = {"unit": "raw", "steps": steps}
    asking = estimates()
    own.encode.requires_grad_(False), own.decode.requires_grad_(False)
    assert asking == estimates() and any(asking)
