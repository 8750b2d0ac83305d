"""Finding the direction in a site that tells a pair's prompts apart."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from typing import get_args

import torch
from torch import Tensor

from gps_metrics.data.directions import ControlKind, Direction, DirectionMethod, DirectionSearch
from gps_metrics.data.errors import CircuitError, CircuitWarning, Inconclusive, as_seed
from gps_metrics.data.inputs.pairs import SIDES, Pair, listed
from gps_metrics.data.results.intervals import SEED
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sample import prompt_digest
from gps_metrics.data.sites import InSite, Position, Site, as_sites
from gps_metrics.engine.anatomy.coordinates import orthonormal
from gps_metrics.experiments.directions import controls, linear
from gps_metrics.experiments.directions.contrast import Classes, PairedActivations, without_reverses
from gps_metrics.experiments.directions.das import AlignmentSearch
from gps_metrics.experiments.directions.linear import probe_accuracy
from gps_metrics.experiments.harness.arguments import (
    located,
    position_of,
    require_count,
)
from gps_metrics.experiments.metrics.interchange import (
    interchanged,
    warn_of_free_interchanges,
    without_the_patch,
)
from gps_metrics.experiments.patching import patch
from gps_metrics.model import Model

# A mean difference counts as noise unless its square is this many times what noise alone gives.
_LEAST_SIGNAL = 2
# Pairs seem to come in both orders if turning some round puts the classes this much further apart.
_GAIN_BY_TURNING = 2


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
    control: ControlKind | None = None,
    steps: int = 100,
    seed: int = SEED,
) -> Direction:
    """The direction in a site that carries the difference between each pair's two prompts.

    A learned direction can fit anything, so measure it on `holdout`, and again with each `control`.

    A mean or a probe is inconclusive if the pairs' differences cancel and turning some round would
    put the classes twice as far apart. DAS turns each pair to agree with most others, and in that
    case has no probe accuracy. The control "task" gives DAS arbitrary words as answers, and a mean
    or a probe each pair's classes in a random order. A control's direction serves no other
    experiment.

    Args:
        model: what `load_model` gives.
        pairs: dev. For "das", each corrupted prompt should call for the foil. Here and in
            `holdout`, a pair that is given both ways counts once.
        site: where to look, such as `ResidPost(3)`.
        at: the position to look at. The direction has none, unless `site` has its own.
        rank: how many dimensions it has.
        method: "das" trains it so that patching it swaps the answers. "mean" is the difference of
            the two classes' means, and "probe" is from a logistic regression. The classes are the
            clean and the corrupted prompts or, if all pairs have the same two answers, those.
            For "das", any pair may come in either order.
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
    model.backend.require_same_at_every_index(placed.host, "a direction")
    seed, is_das = as_seed(seed), method == "das"
    given, given_tests = listed(pairs), [] if holdout is None else listed(holdout)
    dev, classes = without_reverses(given, answers=is_das), Classes.of(given)
    if not is_das:
        classes.require_clear_in(given)
    tests = without_reverses(given_tests, answers=True) if given_tests else []
    has_classes = not (given_tests and classes.are_unclear_in(given_tests))
    if control == "weights":
        model = model.with_random_weights(seed)
    elif control == "task":
        relabel = controls.with_arbitrary_answers if is_das else controls.with_arbitrary_classes
        relabelled = relabel(model, dev + tests, seed)
        dev, tests = relabelled[: len(dev)], relabelled[len(dev) :]

    # A control is meant to be a task that the model cannot do, which is what warnings would say.
    quietly = warnings.catch_warnings(action="ignore", category=CircuitWarning)
    with quietly if control else nullcontext():
        vectors, search = _search(model, dev, placed, method, bool(control), rank, steps, seed)
        prompts = frozenset(prompt_digest(getattr(pair, side)) for pair in dev for side in SIDES)
        name = f"{method} (control {control})" if control else method
        found = Direction(asked, _rounded(vectors), name)._noting(search=search, chosen_on=prompts)
        is_probed = has_classes and search.has_classes
        measured = _measured(model, tests, found, is_probed, position_of(placed))
    # Only now is it marked as a control, which no experiment takes.
    return found._noting(search=search.model_copy(update={"control": control}), measured=measured)


def _require_arguments(
    method: str, control: str | None, holdout: object, rank: int, steps: int
) -> None:
    if method not in get_args(DirectionMethod):
        raise CircuitError(f'method={method!r} is not a method. Use "das", "mean" or "probe".')
    if control not in (None, *get_args(ControlKind)):
        raise CircuitError(f'control={control!r} is not a control. Use "task" or "weights".')
    if control and holdout is None:
        raise CircuitError(
            f'control="{control}" has to be measured as it was trained. Pass holdout= too, and'
            " claim the direction's .interchange_accuracy or .probe_accuracy."
        )
    require_count("rank", rank, of="vectors")
    require_count("steps", steps)


def _one_site(given: Site | str) -> Site:
    site, *others = as_sites(given)
    if others or isinstance(site, InSite):
        raise CircuitError(
            f"{given!r:.60} is not one plain site. Pass one such as ResidPost(3), and call"
            " find_direction again for each other."
        )
    return site


def _search(
    model: Model,
    dev: Sequence[Pair],
    site: Site,
    method: DirectionMethod,
    is_a_control: bool,
    rank: int,
    steps: int,
    seed: int,
) -> tuple[Tensor, DirectionSearch]:
    """The vectors, as [rank, feature], and how the first parts the classes."""
    if rank > (width := model.backend.sample_of(site).shape[1]):
        raise CircuitError(f"rank={rank}, and {site.name} has {width} dimensions. Ask for fewer.")
    contrast = PairedActivations(model, model.backend.encode(dev), site)
    contrast.require_difference()
    classes = Classes.of(dev)
    upper, lower = contrast.by_class(classes)
    differences, threshold = upper - lower, None
    goes_by_order = classes.upper_answer is None
    if method == "das":
        spanning = AlignmentSearch(model, contrast, site).basis(rank, steps, seed)
        differences = differences @ spanning.T @ spanning
        if goes_by_order:  # of which DAS takes no notice, so that its result must not either
            is_mixed = _come_in_both_orders(differences) and not is_a_control
            classes, differences = replace(classes, counterbalanced=is_mixed), _turned(differences)
        rows = torch.cat([differences.mean(dim=0, keepdim=True), spanning])  # the same subspace
    else:
        if not is_a_control:
            _check_cancelling(differences, site, goes_by_order)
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
    basis[0] *= abs(float(differences.mean(dim=0) @ basis[0])) or 1
    threshold = midway if threshold is None else threshold
    return basis, DirectionSearch(method=method, threshold=threshold, **asdict(classes))


def _turned(differences: Tensor) -> Tensor:
    """Each pair's row, negated if it points against most others along their main axis.

    In a tie, the first pair keeps its order.
    """
    main_axis = torch.linalg.svd(differences, full_matrices=False).Vh[0]
    signs = torch.where(differences @ main_axis < 0, -1.0, 1.0)
    of_most = signs.sum().sign() or signs[0]
    return differences * (signs * of_most)[:, None]


def _come_in_both_orders(differences: Tensor) -> bool:
    as_given, turned = (rows.mean(dim=0).norm() for rows in (differences, _turned(differences)))
    return bool(turned > _GAIN_BY_TURNING * as_given)


def _check_cancelling(differences: Tensor, site: Site, goes_by_order: bool) -> None:
    """A mean of `differences` that is like noise comes of the pairs' order, or of the model."""
    of_noise = differences.square().sum() / len(differences) ** 2
    if differences.mean(dim=0).square().sum() >= _LEAST_SIGNAL * of_noise:
        return
    if goes_by_order and _come_in_both_orders(differences):
        raise Inconclusive(
            f"At {site}, the pairs' differences cancel out, as if some pairs were reversed. Put the"
            ' same class first in every pair, give all the same two answers, or use method="das".'
        )
    if len(differences) > 2 * _LEAST_SIGNAL:  # fewer cannot stand out from noise
        message = (
            f"At {site}, the classes differ about as little as chance makes them, so their"
            " direction is mostly noise. Give more pairs, or look at another site."
        )
        warnings.warn(message, CircuitWarning, stacklevel=4)


def _rounded(vectors: Tensor) -> list[list[float]]:
    """To the digits that float32 has, which halves a file."""
    return [[float(f"{entry:.7g}") for entry in row] for row in vectors.tolist()]


def _measured(
    model: Model, holdout: Sequence[Pair], found: Direction, is_probed: bool, at: Position
) -> dict[str, Measurement]:
    if not holdout:
        return {}
    measured = {}
    if is_probed:
        measured["probe_accuracy"] = probe_accuracy(model, holdout, found, at=at)
    if any(pair.foil != () for pair in holdout):
        patched = partial(patch, model, holdout, found, at=at, unit="logits")
        shifts = {into: patched(into=into) for into in SIDES}
        warn_of_free_interchanges(shifts)
        one_way, other_way = (interchanged(shift, into) for into, shift in shifts.items())
        both_ways = (one_way + other_way) / 2
        name = f"interchange accuracy of {found.at(at)} in {model.label}, both ways"
        measured["interchange_accuracy"] = both_ways.named(f"{name}; {without_the_patch(shifts)}")
    return measured
