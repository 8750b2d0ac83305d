"""Path patching (Wang et al. 2022, arXiv 2211.00593): a patch that only chosen receivers see."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, Side
from gps_metrics.data.results.circuit_parts import OUTPUT
from gps_metrics.data.results.measurement import Measurement
from gps_metrics.data.results.sweeps import Sweep
from gps_metrics.data.sites import (
    Flow,
    Head,
    HeadInput,
    InHead,
    MlpHidden,
    MlpIn,
    MlpOut,
    Neuron,
    Position,
    RawMlpOut,
    Site,
    Sites,
    as_sites,
)
from gps_metrics.engine.request import Edit, Readout, Request, Runs, Whole
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.experiments.harness.arguments import (
    SiteGroup,
    describe,
    located,
    position_of,
)
from gps_metrics.experiments.harness.loop import testing
from gps_metrics.experiments.harness.patches import Patches, Unit
from gps_metrics.experiments.harness.swept_sites import SweptPositions, SweptSites
from gps_metrics.experiments.metrics.predictions import Metric
from gps_metrics.model import Model


def path_patch(
    model: Model,
    pairs: Iterable[Pair],
    senders: Sites,
    *,
    to: Sites = OUTPUT,
    at: Position | None = None,
    into: Side = "corrupted",
    unit: Unit = "share",
    metric: Metric | None = None,
    direct: bool = False,
) -> Measurement:
    """`patch` the `senders`, but only along the paths that reach `to` through no other head.

    `to` is "output", or later heads' `Query`, `Key` or `Value`, or an `MlpIn`: at every token,
    unless one has a position of its own. MLPs are recomputed on the way, unless `direct` holds
    them too. Everything after the receivers is recomputed, and so are layers without heads.
    `model`, `pairs`, `at`, `into`, `unit` and `metric`, and the sign, are those of `patch`.
    """
    group = located(model, senders, at)
    swept = sweep_paths(
        model, pairs, [group], to=to, into=into, unit=unit, metric=metric, direct=direct
    )
    return testing(swept[group], senders)


def sweep_paths(
    model: Model,
    pairs: Iterable[Pair],
    senders: Iterable[Sites],
    *,
    to: Sites = OUTPUT,
    at: SweptPositions = None,
    into: Side = "corrupted",
    unit: Unit = "share",
    metric: Metric | None = None,
    direct: bool = False,
) -> Sweep:
    """`path_patch` from each sender alone, and map it to its measurement. A tuple goes together.

    `model`, `pairs`, `senders`, `to`, `at`, `into`, `unit`, `metric` and `direct`, and the sign,
    are those of `path_patch`. `at` also takes several positions, as in `sweep`.
    """
    swept = SweptSites(model, pairs, senders, at, into)
    receivers = () if to == OUTPUT else _receivers(model, to, swept.sites)
    target = describe(receivers) if receivers else "the output"
    end = f"directly to {target}" if direct else f"to {target}"
    patches = Patches(model, swept.pairs, swept.sites, into, unit, metric)
    route = _PastNoHead(model, receivers, into, direct)
    return swept.result(patches.measure_each(swept.groups.values(), route, f" {end}"))


class _PastNoHead:
    """The route to the receivers, or with none to the output, on which every head is held.

    If it is `direct`, so is every MLP.
    """

    def __init__(self, model: Model, receivers: SiteGroup, side: Side, direct: bool) -> None:
        self._receivers, self._side = receivers, side
        self._held = (Head, MlpOut) if direct else (Head,)
        held = [*model.heads, *(model.mlps if direct else ())]
        self.sites = [*receivers, *(site.at("all") for site in held)]

    def confine(self, runs: Runs, requests: list[tuple[EncodedPair, Request]]) -> list[Request]:
        held = [replace(request, held=self._held) for _, request in requests]
        held = _sent_by_their_outputs(runs, held, self._held)
        if not self._receivers:
            return held
        # One pass finds what reaches the receivers, and a second gives them that and nothing else.
        sending = [
            replace(request, readouts=self._in_reach(runs, item, request.edits))
            for (item, _), request in zip(requests, held, strict=True)
        ]
        answers, receiving = runs.answer(sending), []
        for (_, request), sent, arrived in zip(requests, sending, answers, strict=True):
            received = zip(sent.readouts, arrived, strict=True)
            edits = [Edit(readout.site, readout.indices, values) for readout, values in received]
            receiving.append(replace(request, edits=edits))
        return receiving

    def _in_reach(self, runs: Runs, item: EncodedPair, edits: Sequence[Edit]) -> list[Readout]:
        """The later receivers, less any tokens that are known not to see the edits."""
        if not edits:
            return []
        first_depth = min(edit.site.depth for edit in edits)
        first_token = min(min(edit.indices) for edit in edits) if runs.shares_prefixes else 0
        readouts = []
        for site in self._receivers:
            tokens = [i for i in item.indices(position_of(site), self._side) if i >= first_token]
            if tokens and site.depth > first_depth:
                readouts.append(Readout(site, tokens))
        return readouts


def _sent_by_their_outputs(
    runs: Runs, requests: list[Request], held: Sequence[type[Site]]
) -> list[Request]:
    """Edits inside a head or an MLP would end at its held output, so they become edits of that."""
    inside: dict[tuple[int, Site], list[Edit]] = defaultdict(list)  # by request and output
    edits: list[list[Edit]] = [[] for _ in requests]
    for number, request in enumerate(requests):
        for edit in request.edits:
            output = _held_output(edit.site, held)
            (inside[number, output] if output else edits[number]).append(edit)
    asking = []
    for (number, output), within in inside.items():
        tokens = sorted({index for edit in within for index in edit.indices})
        prompt, n_runs = requests[number].prompt, requests[number].n_runs
        if any(isinstance(edit.site.host, HeadInput) for edit in within):
            # Other tokens see an edited key or value too.
            tokens = list(range(tokens[0] if runs.shares_prefixes else 0, len(prompt)))
        asking.append(Request(prompt, [Readout(output, tokens)], within, n_runs=n_runs))
    for (number, _), asked, (values,) in zip(inside, asking, runs.answer(asking), strict=True):
        (readout,) = asked.readouts
        edits[number].insert(0, Edit(readout.site, readout.indices, values))
    return [replace(request, edits=sent) for request, sent in zip(requests, edits, strict=True)]


def _held_output(site: Site, held: Sequence[type[Site]]) -> Site | None:
    if isinstance(site.host, Flow | InHead):
        return Whole(site.layer, Head)
    is_in_an_mlp = isinstance(site.host, MlpIn | Neuron | MlpHidden | RawMlpOut)
    return MlpOut(site.layer) if is_in_an_mlp and MlpOut in held else None


def _receivers(model: Model, to: Sites, senders: Sequence[Site]) -> SiteGroup:
    receivers = as_sites(to)
    for site in receivers:
        if not isinstance(site.host, HeadInput | MlpIn):
            raise CircuitError(
                f'A path cannot end at {site}. Use "{OUTPUT}", an MlpIn, or a head\'s Query, Key '
                "or Value."
            )
        model.backend.require_site(site)
    if max(site.depth for site in receivers) <= min(site.depth for site in senders):
        raise CircuitError(
            f"No sender is before {describe(receivers)}, so there is no path. "
            "Choose earlier senders."
        )
    return tuple(site.at("all") if site.position is None else site for site in receivers)
