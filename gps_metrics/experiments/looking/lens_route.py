"""The logit lens as a patch: a layer's output is put in place of the last layer's.

So the model's own final norm and unembedding read it, whatever those are in its family.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.sites import Site
from gps_metrics.engine.request import (
    FINAL_STATE,
    Edit,
    Progress,
    Prompt,
    Readout,
    Request,
    Runs,
    no_progress,
)
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import check, position_of
from gps_metrics.experiments.harness.loop import write
from gps_metrics.experiments.harness.scores import Intervention, Plan, ScoringLoop, Variant
from gps_metrics.experiments.metrics.scoring import FinalStates, Scorer
from gps_metrics.model import Model

# As a share of a final state's length.
_ROUNDING = 0.05


class StraightToOutput:
    """The route, and a plan for each of the `sites`."""

    def __init__(
        self,
        model: Model,
        items: Sequence[EncodedPair],
        sites: Sequence[Site],
        side: Side,
        scorer: Scorer,
    ) -> None:
        self._model, self._is_checked = model, False
        self._last_layer = model.layers[-1].at("all")
        self.sites = [*sites, self._last_layer]
        self.plans: list[Plan] = [partial(_naming, site, side) for site in sites]
        positions = set(map(position_of, sites))
        check(items, [side], positions)
        for item in items if positions != {"last"} else ():
            last = [len(item.prompt(side)) - 1]
            if any(list(each.indices) != last for each in scorer.passes(item, side)):
                raise item.error(
                    f"its {scorer.name} is over several tokens or within the prompt, which a lens"
                    ' reads only at="last". Use that, or answers of one token.'
                )

    def confine(self, runs: Runs, requests: list[tuple[EncodedPair, Request]]) -> list[Request]:
        if not self._is_checked:
            self._require_one_way_out(runs, requests[0][1].prompt)
        return [self._skipping(runs, each) if each.edits else each for _, each in requests]

    def _skipping(self, runs: Runs, request: Request) -> Request:
        (named,), (scored,) = request.edits, request.readouts
        # At the end of the prompt, an answer's later tokens are read through the lens too.
        tokens = scored.indices if named.site.position == "last" else named.indices
        values = runs.read(request.prompt, named.site, tokens)
        return replace(request, edits=[Edit(self._last_layer, scored.indices, values)])

    def _require_one_way_out(self, runs: Runs, prompt: Prompt) -> None:
        """Given the first token's last output, the last token must get its final state."""
        last = [len(prompt) - 1]
        moved = Edit(self._last_layer, last, runs.read(prompt, self._last_layer, [0]))
        ((state,),) = runs.answer([Request(prompt, [Readout(FINAL_STATE, last)], [moved])])
        expected = runs.read(prompt, FINAL_STATE, [0]).float()
        if (state - expected).norm() > _ROUNDING * expected.norm():
            raise CircuitError(
                f"{self._model.source}: its prediction depends on more than its last layer's output"
                " at that token, so it has no logit lens. Patch its layers with sweep instead."
            )
        self._is_checked = True


class LoopWithCleanAtEachPosition(ScoringLoop):
    """It compares a lens's prediction with the model's own at the same position."""

    def run_items(
        self,
        runs: Runs,
        items: Sequence[EncodedPair],
        plans: Sequence[Plan] = (),
        progress: Progress = no_progress,
    ) -> list[list[FinalStates]]:
        by_item = super().run_items(runs, items, plans, progress)
        # The last of the route's sites is its own, and the others are those of the plans.
        positions = [position_of(site) for site in self.needs.sites[:-1]]
        asked = [(item, at) for item in items for at in dict.fromkeys(positions) if at != "last"]
        if not (asked and self.scorer.compares_with_clean):
            return by_item
        last_layer = self.model.layers[-1]
        variants = [
            Variant(item, "clean", _naming(last_layer.at(at), "clean", runs, item))
            for item, at in asked
        ]
        clean_at = dict(zip(asked, self.run_variants(runs, variants), strict=True))
        for item, its in zip(items, by_item, strict=True):
            for number, at in enumerate(positions, start=len(self.sides)):
                its[number] = replace(
                    its[number], clean=clean_at.get((item, at), its[number].clean)
                )
        return by_item


def _naming(site: Site, side: Side, _: Runs, item: EncodedPair) -> Intervention:
    """An edit that changes nothing, and only tells the route what to read."""
    return Intervention([write(item, site, side, torch.clone)])
