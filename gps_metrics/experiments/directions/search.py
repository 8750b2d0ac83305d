"""Finding the direction in a site that tells a pair's prompts apart."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from gps_metrics.data.direction_files import Control, DirectionMethod, DirectionSearch
from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError, CircuitWarning, Inconclusive
from gps_metrics.data.inputs.pairs import Pair, by_item
from gps_metrics.data.results.intervals import SEED
from gps_metrics.data.results.matching import digest
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.sites import InSite, Position, Site, as_sites
from gps_metrics.engine.anatomy.coordinates import orthonormal
from gps_metrics.engine.model import Model
from gps_metrics.experiments.directions import controls, linear
from gps_metrics.experiments.directions.contrast import SIDES, Classes, Contrast
from gps_metrics.experiments.directions.das import AlignmentSearch
from gps_metrics.experiments.directions.probing import probe_accuracy
from gps_metrics.experiments.harness.arguments import is_a_count, located, position_of
from gps_metrics.experiments.metrics.interchange import interchanged, warn_of_free_interchanges
from gps_metrics.experiments.patching import patch

# A mean difference counts as noise unless its square is this many times what noise alone gives.
_LEAST_SIGNAL = 2


@torch.inference_mode(False)  # so that what it reads can be used with gradients
def find_direction(
    model: Model,
    pairs: Iterable[Pair],
    site: Site | str,
    *,
    at: Position | None = None,
    rank: int = 1,
    method: DirectionMethod = "das",
    holdout: Iterable[Pair] | None = None,
    control: Control | None = None,
    steps: int = 100,
    seed: int = SEED,
) -> Direction:
    """The direction in a site that carries the difference between each pair's two prompts.

    A learned direction can fit anything, so measure it on `holdout`, and again with each `control`.

    Args:
        model: what `load_model` gives.
        pairs: dev. For "das", each corrupted prompt should call for the foil.
        site: where to look, such as `ResidPost(3)`.
        at: the position to look at. The direction has none, unless `site` has its own.
        rank: how many dimensions it has.
        method: "das" trains it so that patching it swaps the answers. "mean" is the difference of
            the two classes' means, and "probe" is from a logistic regression. The classes are the
            clean and the corrupted prompts or, if all pairs have the same two answers, those.
        holdout: other pairs, on which its `.interchange_accuracy` and `.probe_accuracy` are taken.
        control: run the same search and measure on random "weights", or on a "task" with arbitrary
            answers. It needs `holdout`.
        steps: for "das", each of up to 8 pairs.
        seed: of the search, and of the control.

    Returns:
        A direction that remembers its pairs. Its first vector points to the class of the first
        clean prompt, and is as long as the classes' means lie apart on it.
    """
    _require_arguments(method, control, holdout, rank, steps)
    asked, placed = _one_site(site), located(model, site, at)[0]
    dev = list(by_item(pairs).values())
    tests = [] if holdout is None else list(by_item(holdout).values())
    if control == "weights":
        model = model.with_random_weights(seed)
    elif control == "task":
        is_das = method == "das"
        relabel = controls.with_arbitrary_answers if is_das else controls.with_arbitrary_classes
        relabelled = relabel(model, dev + tests, seed)
        dev, tests = relabelled[: len(dev)], relabelled[len(dev) :]

    # A control is meant to be a task that the model cannot do, which is what warnings would say.
    quietly = warnings.catch_warnings(action="ignore", category=CircuitWarning)
    with quietly if control else nullcontext():
        classes = Classes.of(dev)
        vectors, threshold = _vectors(model, dev, placed, classes, method, rank, steps, seed)
        search = DirectionSearch(
            method=method, control=control, threshold=threshold, **asdict(classes)
        )
        prompts = frozenset(digest(getattr(pair, side)) for pair in dev for side in SIDES)
        name = f"{method} (control {control})" if control else method
        found = Direction(asked, _rounded(vectors), name)._noting(search=search, chosen_on=prompts)
        return found._noting(measured=_measured(model, tests, found, position_of(placed)))


def _require_arguments(
    method: str, control: str | None, holdout: object, rank: int, steps: int
) -> None:
    if method not in get_args(DirectionMethod):
        raise CircuitError(f'method={method!r} is not a method. Use "das", "mean" or "probe".')
    if control not in (None, *get_args(Control)):
        raise CircuitError(f'control={control!r} is not a control. Use "task" or "weights".')
    if control and holdout is None:
        raise CircuitError(
            f'control="{control}" has to be measured as it was trained. Pass holdout= too, and'
            " claim the direction's .interchange_accuracy or .probe_accuracy."
        )
    for name, number in {"rank": rank, "steps": steps}.items():
        if not is_a_count(number):
            raise CircuitError(f"{name}={number!r} is not a whole number from 1 up. Use one.")


def _one_site(given: Site | str) -> Site:
    site, *others = as_sites(given)
    if others or isinstance(site, InSite):
        raise CircuitError(
            f"{given!r:.60} is not one plain site. Pass one such as ResidPost(3), and call"
            " find_direction again for each other."
        )
    return site


def _vectors(
    model: Model,
    dev: Sequence[Pair],
    site: Site,
    classes: Classes,
    method: DirectionMethod,
    rank: int,
    steps: int,
    seed: int,
) -> tuple[Tensor, float]:
    """[rank, feature], and the component along the first that parts the classes."""
    if rank > (width := model.sample_of(site).shape[1]):
        raise CircuitError(f"rank={rank}, and {site.name} has {width} dimensions. Ask for fewer.")
    contrast = Contrast(model, model.encode(dev), site)
    contrast.require_difference()
    upper, lower = contrast.by_class(classes)
    apart, threshold = (upper - lower).mean(dim=0), None
    if method == "das":
        spanning = AlignmentSearch(model, contrast, site).basis(rank, steps, seed)
        rows = torch.cat([(apart @ spanning.T @ spanning)[None], spanning])  # the same subspace
    else:
        _warn_if_cancelling(upper - lower, site)
        if method == "mean":
            rows = linear.by_means(upper, lower, rank)
        else:
            rows, threshold = linear.by_probes(upper, lower, rank)

    basis = orthonormal(rows)[:rank]
    if len(basis) < rank:
        raise Inconclusive(
            f"At {site}, the classes differ in {len(basis)} dimensions, and rank={rank} needs more."
            " Lower it, or give more pairs that differ in the same way."
        )
    midway = float((upper + lower).mean(dim=0) @ basis[0]) / 2
    basis[0] *= abs(float(apart @ basis[0])) or 1
    return basis, midway if threshold is None else threshold


def _warn_if_cancelling(differences: Tensor, site: Site) -> None:
    """`differences` has a row for each pair."""
    of_noise = differences.square().sum() / len(differences) ** 2
    is_noise = differences.mean(dim=0).square().sum() < _LEAST_SIGNAL * of_noise
    if is_noise and len(differences) > 2 * _LEAST_SIGNAL:
        message = (
            f"At {site}, the pairs' differences cancel out, so their direction is mostly noise. Put"
            ' the same class first in every pair, or use method="das".'
        )
        warnings.warn(message, CircuitWarning, stacklevel=4)


def _rounded(vectors: Tensor) -> list[list[float]]:
    """To the digits that float32 has, which halves a file."""
    return [[float(f"{entry:.7g}") for entry in row] for row in vectors.tolist()]


def _measured(
    model: Model, holdout: Sequence[Pair], found: Direction, at: Position
) -> dict[str, Measurement]:
    if not holdout:
        return {}
    measured = {"probe_accuracy": probe_accuracy(model, holdout, found, at=at)}
    if any(pair.foil != () for pair in holdout):
        patched = partial(patch, model, holdout, found, at=at, unit="logits")
        shifts = {into: patched(into=into) for into in SIDES}
        warn_of_free_interchanges(shifts)
        one_way, other_way = (interchanged(shift, into) for into, shift in shifts.items())
        both_ways = (one_way + other_way) / 2
        name = f"interchange accuracy of {found.at(at)} in {model.label}, both ways"
        measured["interchange_accuracy"] = both_ways.named(name)
    return measured
