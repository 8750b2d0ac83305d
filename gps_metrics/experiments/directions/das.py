"""Distributed alignment search (Geiger et al. 2023): train a subspace whose patch swaps answers."""

import math
import random
from collections.abc import Sequence
from itertools import cycle, islice

import torch
from torch import Tensor
from torch.nn.functional import softplus

from gps_metrics.data.inputs.pairs import SIDES, Side
from gps_metrics.data.sites import Site
from gps_metrics.engine.batching import split_evenly
from gps_metrics.engine.request import Edit, Needs, Runs
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.directions.contrast import PairedActivations
from gps_metrics.experiments.harness.arguments import check, position_of
from gps_metrics.experiments.harness.progress import progress_bar
from gps_metrics.experiments.harness.scores import Intervention, ScoringLoop, Variant
from gps_metrics.experiments.metrics.answers import LogOdds
from gps_metrics.model import Model

_PAIRS_IN_A_STEP = 8
# Adam's first steps move each entry by about this share of its starting size.
_STEP_SIZE = 0.3


class AlignmentSearch:
    """Its loss is logistic: a patch into either prompt should give the source's answer."""

    def __init__(self, model: Model, contrast: PairedActivations, site: Site) -> None:
        self._model, self._contrast, self._site, self._scorer = model, contrast, site, LogOdds()
        check(contrast.items, SIDES, [], self._scorer)

    @torch.enable_grad()
    def basis(self, rank: int, steps: int, seed: int) -> Tensor:
        """[rank, feature], orthonormal."""
        width = self._model.backend.sample_of(self._site).shape[1]
        start = torch.randn(width, rank, generator=torch.Generator().manual_seed(seed))
        columns = (start / math.sqrt(width)).requires_grad_()
        optimiser = torch.optim.Adam([columns], lr=_STEP_SIZE / math.sqrt(width))
        schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, steps)
        items = random.Random(seed).sample(list(self._contrast.items), len(self._contrast.items))
        batches = islice(cycle(split_evenly(items, _PAIRS_IN_A_STEP, size=1)), steps)
        with self._model.backend.one_experiment(), progress_bar("aligning", steps) as bar:
            for batch in batches:
                basis = torch.linalg.qr(columns).Q
                optimiser.zero_grad()
                basis.backward(self._gradient(batch, basis.detach()))
                optimiser.step()
                schedule.step()
                bar.update()
        return torch.linalg.qr(columns.detach()).Q.T

    def _gradient(self, batch: Sequence[EncodedPair], basis: Tensor) -> Tensor:
        """Of the batch's mean loss, by the basis, which is [feature, rank]."""
        needs = Needs([self._site], gradients=True)
        loop = ScoringLoop(self._model, batch, SIDES, needs, scorer=self._scorer)
        leaf = basis.clone().requires_grad_()

        def of_batch(runs: Runs, items: Sequence[EncodedPair]) -> Tensor:
            variants = [self._patched(item, side, leaf) for item in items for side in SIDES]
            toward_target = torch.tensor([1, -1] * len(items))
            (gradient,) = loop.gradients(
                runs, variants, [leaf], lambda scores: softplus(scores * toward_target.to(scores))
            )
            return gradient

        return loop.total_gradient(of_batch, self._first_edited) / len(batch)

    def _patched(self, item: EncodedPair, side: Side, basis: Tensor) -> Variant:
        change = self._contrast.change[item, side] @ basis @ basis.T
        edit = Edit(self._site, item.indices(position_of(self._site), side), change, adds=True)
        return Variant(item, side, Intervention([edit]))

    def _first_edited(self, item: EncodedPair) -> int:
        return item.indices(position_of(self._site), "clean")[0]
