"""The heads that lead a grid, and whether those that led on record still do."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gps_metrics.report.wording import drift, numbers
from gps_metrics.verdicts.figures import Series, Snapshot
from gps_metrics.verdicts.record import ClaimRecord, ModelRecord

_UNLESS_CHOSEN = 4


class Leader(NamedTuple):
    rank: int
    head: str
    value: str
    on_record: str
    chosen: bool


@dataclass(frozen=True)
class Ranking:
    title: str
    leaders: list[Leader]

    @property
    def line(self) -> str:
        listed = ", ".join(
            f"{leader.rank}. {leader.head} {leader.value}" for leader in self.leaders
        )
        return f"{self.title}: {listed}"


def chosen_heads(model: ModelRecord | None, grid: Snapshot) -> list[str]:
    """The grid's heads that are among the suite's recorded choices."""
    names = re.findall(r'\{"site": "(L\d+H\d+)', json.dumps(model.choices if model else {}))
    return [head for head in dict.fromkeys(names) if head.partition("H")[0] in grid.series]


def rankings(model: ModelRecord | None, claims: Sequence[ClaimRecord]) -> Iterator[Ranking]:
    """For each grid, its leading heads, and any chosen ones that are not among them."""
    for claim in claims:
        for attachment, grid in drift.snapshots_of(claim):
            if grid.is_grid:
                yield Ranking(attachment.title, _leaders(grid, chosen_heads(model, grid)))


def still_leading(grid: Snapshot, chosen: Sequence[str]) -> str | None:
    """Whether the heads that led on record lead now, with both values of each."""
    if not grid.baseline or grid.mismatched():
        return None
    count, now = len(chosen) or _UNLESS_CHOSEN, _ranked(grid.series, grid)
    led = dict(list(_ranked(grid.baseline, grid).items())[:count])
    rank = {head: place for place, head in enumerate(now, start=1)}
    stayed = sum(rank[head] <= count for head in led)

    def change(head: str) -> str:
        fell = f" (now rank {rank[head]})" if rank[head] > count else ""
        return (
            f"{head} {numbers.number(led[head], grid.unit)} ->"
            f" {numbers.number(now[head], grid.unit)}{fell}"
        )

    verdict = (
        f"the same {stayed} heads lead"
        if stayed == len(led)
        else f"{stayed} of the {len(led)} leaders still lead"
    )
    return f"{verdict}: {', '.join(map(change, led))}"


def _leaders(grid: Snapshot, chosen: Sequence[str]) -> list[Leader]:
    recorded = {
        head: numbers.number(value, grid.unit)
        for head, value in _by_head(grid.baseline or {}).items()
    }
    return [
        Leader(rank, head, numbers.number(value, grid.unit), recorded.get(head, ""), head in chosen)
        for rank, (head, value) in enumerate(_ranked(grid.series, grid).items(), start=1)
        if rank <= (len(chosen) or _UNLESS_CHOSEN) or head in chosen
    ]


def _ranked(series: Series, grid: Snapshot) -> dict[str, float]:
    """Strongest first, in the direction of the grid's largest effect on record: an ablation's are
    negative.
    """
    largest = max(_by_head(grid.baseline or grid.series).values(), key=abs, default=0)
    return dict(sorted(_by_head(series).items(), key=lambda entry: entry[1], reverse=largest >= 0))


def _by_head(series: Series) -> dict[str, float]:
    return {
        f"{layer}H{head}": value
        for layer, values in series.items()
        for head, value in enumerate(values)
    }
