"""Finding a circuit of a given size that scores each item as the whole model does."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor
from tqdm.auto import tqdm

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair
from gps_metrics.data.results.circuits import Circuit, Part
from gps_metrics.data.results.measurement import SEED, Measurement
from gps_metrics.engine.executors.edges.graph import Graph
from gps_metrics.engine.model import Model
from gps_metrics.engine.text.items import Item
from gps_metrics.experiments.circuits.criteria import require_gap
from gps_metrics.experiments.circuits.edge_runs import EdgeRuns
from gps_metrics.experiments.circuits.remainders import shape_of
from gps_metrics.experiments.harness.arguments import is_a_count, require_model
from gps_metrics.experiments.harness.loop import progress_bar
from gps_metrics.experiments.harness.values import Fill, require_fill
from gps_metrics.experiments.metrics.predictions import Metric, scorer_for

_CANDIDATES_PER_PART = 10
_ATTRIBUTION_BATCHES = 20
_LEARNING_RATE = 0.15
_SHRINKING_SHARE = 0.5  # of the steps, over which all the candidates shrink to the size asked for
# The last steps' circuits are compared on this many batches, one circuit every so many steps.
_JUDGING_BATCHES, _FINALISTS, _STEPS_APART = 12, 4, 8
# Tips a part that does nothing out of the circuit, and is too small to move any other.
_RENT = 1e-7
# Of ablated values, which are needed again each time that their batch comes up.
_BYTES_TO_KEEP = 1.2e9

Batch = Sequence[Item]


def find_circuit(
    model: Model,
    pairs: Iterable[Pair],
    *,
    edges: int | None = None,
    nodes: int | None = None,
    to: Fill = "resample",
    over: Iterable[Pair] | None = None,
    metric: Metric | None = None,
    steps: int = 160,
    seed: int = SEED,
) -> Circuit:
    """A circuit of that many `edges`, or `nodes`, that scores the pairs as the whole model does.

    Integrated gradients propose ten times as many parts. Gradient descent then narrows those down
    and exchanges them, against each item's squared error, so that heads which oppose the answer
    stay in and the score is matched, not maximised. Test the circuit on other pairs than these.

    Args:
        model: what `load_model` gives.
        pairs: the dev items. A hundred or more keep the circuit from fitting their accidents.
        edges: how many edges it has.
        nodes: or else how many heads and MLPs.
        to: what the rest of the model is ablated to, as in `ablate`; and so is `over`.
        metric: what a run is scored by. It must be differentiable.
        steps: of gradient descent, each on one batch of pairs. With 0, the gradients alone choose.
        seed: for the order of the batches.
    """
    require_model(model)
    require_fill(to, over)
    size = nodes if edges is None else edges
    if (edges is None) == (nodes is None) or size is None or not is_a_count(size):
        raise CircuitError("A circuit needs one size, of 1 or more. Pass edges= or else nodes=.")
    if steps != 0 and not is_a_count(steps):
        raise CircuitError(f"steps={steps!r} is not a number of steps. Use 0 or more.")
    items, scorer = model.encode(pairs), scorer_for(metric)
    with model.wired(gradients=True) as wiring:
        space = _Space(wiring.graph, of_edges=edges is not None)
        if size > len(space):
            kind = "edges" if space.of_edges else "nodes"
            raise CircuitError(
                f"{kind}={size}, and {model.source} has {len(space):,}. Ask for fewer."
            )
        runs = EdgeRuns(model, wiring, items, scorer, to, over, bytes_to_keep=_BYTES_TO_KEEP)
        with progress_bar("finding a circuit", _ATTRIBUTION_BATCHES + steps) as bar:
            chosen = _Search(runs, space, size, random.Random(seed), bar).best(steps)
    return Circuit(map(space.part, chosen.tolist()), shape=shape_of(model))


@dataclass
class _Space:
    """The parts to choose among, by number: all edges, or all heads and MLPs."""

    graph: Graph
    of_edges: bool

    def __post_init__(self) -> None:
        self._cells = self.graph.exists.flatten().nonzero()[:, 0]

    def __len__(self) -> int:
        return len(self._cells) if self.of_edges else len(self.graph.sources) - 1

    def kept(self, weights: Tensor) -> Tensor:
        """Every edge's weight, given each part's. A node's is that of all the edges from it."""
        shape = self.graph.exists.shape
        if self.of_edges:
            return torch.zeros(shape.numel()).index_put((self._cells,), weights).view(shape)
        return torch.cat([torch.ones(1), weights]).expand(shape)  # the embedding always stays

    def only(self, numbers: Tensor, weights: Tensor | None = None) -> Tensor:
        """`kept` for those parts alone."""
        own = torch.ones(len(numbers)) if weights is None else weights
        return self.kept(torch.zeros(len(self)).index_put((numbers,), own))

    def part(self, number: int) -> Part | str:
        if self.of_edges:
            return self.graph.edge(int(self._cells[number]))
        return self.graph.sources[number + 1]


class _Search:
    def __init__(
        self, runs: EdgeRuns, space: _Space, size: int, generator: random.Random, bar: tqdm
    ) -> None:
        self._runs, self._space, self._size, self._bar = runs, space, size, bar
        self._generator = generator
        self._batches = self._shuffled_forever()
        self._judged = list(islice(self._batches, min(len(runs.batches), _JUDGING_BATCHES)))
        (errors,) = self._errors_on_judged([torch.zeros(0, dtype=torch.long)])
        gaps = {str(number): -error for number, error in enumerate(errors.tolist())}
        require_gap(gap := Measurement(gaps, runs.scorer.unit))
        self._gap = abs(gap.value)

    def best(self, steps: int) -> Tensor:
        """The numbers of the circuit's parts."""
        sizes = self._attributions()
        n_candidates = min(len(sizes), _CANDIDATES_PER_PART * self._size)
        sizes, candidates = sizes.topk(n_candidates)
        if not steps or n_candidates == self._size:
            return candidates[: self._size]
        met = self._descend(
            candidates, sizes.clamp(min=1e-6 * float(sizes[0]) + 1e-30).log(), steps
        )
        finalists = met[::-_STEPS_APART][:_FINALISTS]
        # To be always too high or too low is worse than to err both ways.
        faults = [
            each.abs().mean() + each.mean().abs() for each in self._errors_on_judged(finalists)
        ]
        return finalists[int(torch.stack(faults).argmin())]

    def _attributions(self) -> Tensor:
        """The size of each part's gradient, summed from a faint model to the whole one."""
        total = torch.zeros(len(self._space))
        for step, batch in enumerate(islice(self._batches, _ATTRIBUTION_BATCHES)):
            # A path of several edges carries little until all their weights are near 1.
            weight = ((step + 0.5) / _ATTRIBUTION_BATCHES) ** 0.25
            weights = torch.full_like(total, weight).requires_grad_()
            errors = self._errors(batch, self._space.kept(weights))
            total += torch.autograd.grad(errors.sum(), weights)[0]
            self._bar.update()
        return total.abs()

    def _descend(self, candidates: Tensor, ranks: Tensor, steps: int) -> list[Tensor]:
        """The circuit after each step: the candidates of the highest `ranks`."""
        optimiser = torch.optim.Adam([ranks.requires_grad_()], _LEARNING_RATE, eps=1e-10)
        slowing = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.1, steps)
        met = []
        for step, batch in enumerate(islice(self._batches, steps)):
            # A part that only works with others shows its worth while those are still in.
            still_to_shrink = max(0, 1 - step / (_SHRINKING_SHARE * steps))
            size = round(self._size * (len(candidates) / self._size) ** still_to_shrink)
            leading = ranks.detach().topk(size)
            is_in = torch.zeros_like(ranks).index_fill(0, leading.indices, 1)
            # Straight through: the pass is of the real circuit, and the gradient of a soft one.
            soft = torch.sigmoid(ranks - leading.values[-1])
            weights = is_in + (soft - soft.detach())
            errors = self._errors(batch, self._space.only(candidates, weights)) / self._gap
            optimiser.zero_grad()
            (errors.square().mean() + _RENT * (weights * is_in).sum()).backward()
            optimiser.step()
            slowing.step()
            met.append(candidates[ranks.topk(self._size).indices])
            self._bar.update()
        return met

    def _errors(self, batch: Batch, kept: Tensor) -> Tensor:
        """Each item's score with those edges, less its intact score."""
        scores = self._runs.scores(batch, kept)
        return scores - torch.tensor([self._runs.intact[item] for item in batch])

    @torch.no_grad()
    def _errors_on_judged(self, circuits: Sequence[Tensor]) -> list[Tensor]:
        masks = list(map(self._space.only, circuits))
        by_batch = [[self._errors(batch, kept) for kept in masks] for batch in self._judged]
        return [torch.cat(errors) for errors in zip(*by_batch, strict=True)]

    def _shuffled_forever(self) -> Iterator[Batch]:
        batches = self._runs.batches
        while True:
            yield from self._generator.sample(batches, len(batches))
