"""Finding a circuit that scores each item as the whole model does."""

import math
import random
import warnings
from collections.abc import Iterable
from numbers import Real

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError, CircuitWarning, as_seed
from gps_metrics.data.inputs.pairs import Pair, listed
from gps_metrics.data.results.circuits import Circuit, SearchRecord
from gps_metrics.data.results.intervals import SEED
from gps_metrics.experiments.circuits.descent import Search
from gps_metrics.experiments.circuits.objective import Objective
from gps_metrics.experiments.circuits.remainders import shape_of
from gps_metrics.experiments.circuits.routes import require_parts_that_add_up
from gps_metrics.experiments.circuits.spaces import Edges, Flows, Nodes, Space
from gps_metrics.experiments.circuits.words import with_words
from gps_metrics.experiments.harness.ablations import Ablations
from gps_metrics.experiments.harness.arguments import is_a_count, require_count, require_model
from gps_metrics.experiments.harness.values.choosing import Fill
from gps_metrics.experiments.harness.values.kinds import Zeros
from gps_metrics.experiments.metrics.predictions import Metric
from gps_metrics.model import Model

# A result whose faithfulness is lower than this, or as far above 1, gets a warning.
_LEAST_FAITHFUL = 0.5
_FIRST_SIZE = 25
# The search ends once the largest size that failed is within this factor of one that served.
_CLOSE_ENOUGH = 1.2


@torch.inference_mode(False)  # which also turns gradients on
def find_circuit(
    model: Model,
    pairs: Iterable[Pair],
    *,
    edges: int | None = None,
    nodes: int | None = None,
    flows: int | None = None,
    faithfulness: float | None = None,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
    steps: int = 160,
    repeats: int = 0,
    seed: int = SEED,
) -> Circuit:
    """A circuit of `edges`, `nodes` or `flows` that scores the pairs as the whole model does.

    Integrated gradients propose ten times as many parts. Gradient descent then narrows those down
    and exchanges them, against each item's squared error, so that heads which oppose the answer
    stay in and the score is matched, not maximised. Every edge in it leads on to the output.

    The circuit has `weights`. It remembers these pairs, and a claim that tests it on them needs
    `in_sample=True`. A search warns if its result is more than 0.5 from a faithfulness of 1, or
    keeps less than asked.

    A batch is up to 8 pairs and 128 tokens, counted from a pair's first difference if it resamples
    from its own corrupted prompt. Each further pair costs one plain pass, and up to 1.2 GB of
    ablated values are kept.

    Args:
        model: what `load_model` gives.
        pairs: the dev items. A hundred or more keep the circuit from fitting their accidents.
        edges: how many edges it has; with `faithfulness`, how many at most.
        nodes: or else how many heads and MLPs.
        flows: or else how many flows, for a route. They run between the stretches into which the
            pairs' named positions divide a prompt, such as "[verb]" and "[after verb]". It
            is drawn under the words of the first pair.
        faithfulness: such as 0.9, for the smallest circuit that it finds to keep between 90% and
            110% of the behaviour on these pairs, above the empty circuit. It searches several
            sizes, and so takes several times as long.
        to: what the rest of the model is ablated to, as in `ablate`.
        over: the pairs to take a mean over, or to resample from.
        metric: what a run is scored by. It must be differentiable.
        steps: of gradient descent at most, each on one batch. With 0, the gradients alone choose.
        repeats: how often to search again for that size, with another seed and the pairs drawn
            with replacement. The circuit is the same, and has a `stability` and `stable` parts.
        seed: for the order of the batches.
    """
    require_model(model)
    size = _require_size([edges, nodes, flows], faithfulness)
    require_count("steps", steps, least=0)
    require_count("repeats", repeats, least=0)
    pairs = listed(pairs)
    space: Space = Flows(model, pairs) if flows else Nodes(model) if nodes else Edges(model)
    if flows:
        require_parts_that_add_up(to)
    if size and size > len(space):
        raise CircuitError(
            f"{space.name}={size}, and {model.source} has {len(space):,}. Ask for fewer."
        )
    ablations = Ablations(model, pairs, space.sites, to, over, metric, edges=not (nodes or flows))
    with model.backend.one_experiment():
        objective, generator = Objective(ablations, space), random.Random(as_seed(seed))
        items, size = objective.items, size or len(space)
        search = Search(objective, space, items, generator, judges_all=bool(faithfulness))
        sizing = Sizing(search, faithfulness or _LEAST_FAITHFUL, steps)
        chosen = sizing.smallest(most=size) if faithfulness else search.best(size, steps)
        if not sizing.serves(chosen):
            _warn_of(len(chosen), space.name, search.faithfulness(chosen), faithfulness, ablations)
        weights = search.weights(chosen)
        found_again = []
        for _ in range(repeats):
            resampled = generator.choices(items, k=len(items))
            again = Search(objective, space, resampled, generator, gap=search.gap)
            found_again.append(set(again.best(len(chosen), steps).tolist()))

    parts = {number: space.part(number) for number in chosen.tolist()}
    circuit = Circuit(parts.values(), shape=shape_of(model), chosen_on=(i.pair for i in items))
    weight_of = dict(zip(map(str, parts.values()), weights.tolist(), strict=True))
    # Zeros can leave a norm without a gradient, and the circuit is no worse for that.
    weight_of = weight_of if weights.isfinite().all() else {}
    circuit._search = SearchRecord(
        weights={name: float(f"{weight:.4g}") for name, weight in weight_of.items()},
        found_again={
            str(part): "".join(str(int(number in found)) for found in found_again)
            for number, part in (parts.items() if repeats else ())
        },
        faithfulness_by_size=sizing.faithfulness_by_size,
    )
    return with_words(model, items[0].pair, circuit) if flows else circuit


def _require_size(given: list[int | None], faithfulness: float | None) -> int | None:
    """The number of parts, if one is given."""
    sizes = [size for size in given if size is not None]
    if faithfulness is not None and not (isinstance(faithfulness, Real) and 0 < faithfulness < 1):
        raise CircuitError(
            f"faithfulness={faithfulness!r} is not a share between 0 and 1. Use one such as 0.9."
        )
    if len(sizes) > 1 or not (sizes or faithfulness) or not all(map(is_a_count, sizes)):
        raise CircuitError(
            "A circuit needs one size, of 1 or more. Pass edges=, nodes= or flows=, or have it"
            " chosen with faithfulness=0.9."
        )
    return sizes[0] if sizes else None


def _warn_of(size: int, parts: str, kept: float, wanted: float | None, ablated: Ablations) -> None:
    verdict = f"and {wanted:.0%} was asked for" if wanted else "so they are not a circuit for it"
    is_to_zero = isinstance(ablated.values, Zeros)
    remedy = ', or to="resample", since zeros can break a model' if is_to_zero else ""
    problem = (
        f"find_circuit: its {size} {parts} keep {kept:z.0%} of the behaviour even on dev,"
        f" {verdict}. Try more {parts}{remedy}."
    )
    warnings.warn(problem, CircuitWarning, stacklevel=4)


class Sizing:
    """A circuit serves if its faithfulness is no further from 1 than `wanted` is, on either side.

    `faithfulness_by_size` has what each search came to, and the result.
    """

    def __init__(self, search: Search, wanted: float, steps: int) -> None:
        self._search, self._wanted, self._steps = search, wanted, steps
        self.faithfulness_by_size: dict[int, float] = {}

    def smallest(self, most: int) -> Tensor:
        """The smallest circuit that it finds to serve, or else its best of the `most` parts."""
        # Gradients alone cost little, and give a size to come down from.
        size = min(_FIRST_SIZE, most)
        while not self.serves(best := self._search.choice_of_gradients(size)) and size < most:
            size = min(2 * size, most)
        if not self.serves(best) and not self.serves(best := self._searched(most)):
            return best

        too_small = 0
        while len(best) > max(too_small + 1, _CLOSE_ENOUGH * too_small):
            # Descent may need a hundredth of the gradients' size, so the steps are by factors.
            lower = too_small or min(_FIRST_SIZE, len(best) / 4)
            size = round(math.sqrt(lower * len(best)))
            if self.serves(tried := self._searched(size)):
                best = tried
            else:
                too_small = size
        return self._noted(best)

    def serves(self, circuit: Tensor) -> bool:
        """Whether that circuit is faithful enough."""
        return abs(1 - self._search.faithfulness(circuit)) <= 1 - self._wanted

    def _searched(self, size: int) -> Tensor:
        return self._noted(self._search.best(size, self._steps, is_enough=self.serves))

    def _noted(self, circuit: Tensor) -> Tensor:
        self.faithfulness_by_size[len(circuit)] = self._search.faithfulness(circuit)
        return circuit
