"""Whether a direction tells two classes of prompts apart. The model need not use it for that."""

from collections.abc import Iterable

from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import SIDES, Pair, listed
from gps_metrics.data.results.measurement import Count, Measurement
from gps_metrics.data.sites import Position
from gps_metrics.experiments.directions.contrast import Classes, Contrast, without_reverses
from gps_metrics.experiments.harness.arguments import located
from gps_metrics.experiments.harness.loop import sample_of
from gps_metrics.model import Model


def probe_accuracy(
    model: Model, pairs: Iterable[Pair], direction: Direction, *, at: Position | None = None
) -> Measurement:
    """The share of the pairs, from 0 to 1, in which a direction classifies both prompts right.

    A prompt's class is the side of dev's threshold on which its component along the first vector
    lies. Guessing gets 25% at best. A pair that is given both ways counts once.

    Args:
        model: what `load_model` gives.
        pairs: the items, each with a clean and a corrupted prompt.
        direction: what `find_direction` gave.
        at: the position to read, unless the direction has its own.
    """
    search = direction._search if isinstance(direction, Direction) else None
    if search is None:
        raise CircuitError(
            f"{direction!r:.60} is not from find_direction, and so has no threshold between its"
            " classes. Find it there, or read its components with activations."
        )
    search.require_classes(direction)
    (site,) = located(model, direction, at)
    given, classes = listed(pairs), Classes(search.upper_answer, search.counterbalanced)
    classes.require_clear_in(given)
    items = model.backend.encode(without_reverses(given, answers=False))
    upper, lower = Contrast(model, items, site).by_class(classes)
    are_right = (upper[:, 0] > search.threshold) & (lower[:, 0] < search.threshold)
    by_item = dict(zip((item.name for item in items), are_right.tolist(), strict=True))
    right = Count(by_item, sample_of(items, SIDES, answers=False).testing(direction))
    return right.share.named(f"pairs whose prompts {site} both classifies right")
