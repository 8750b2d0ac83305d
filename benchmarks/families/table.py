"""What the survey found, as lines for a terminal and as tables for the docs."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Literal, NamedTuple

ENGINES = ("fast", "general", "transformer_lens")
_VERDICTS = ("right", "refused", "wrong", "crashed")
_HEADING = "## Results\n"


class CheckResult(NamedTuple):
    """How one engine did, and why if it was not right. `error` is in logits."""

    verdict: Literal["right", "refused", "wrong", "crashed"]
    cause: str = ""
    error: float = 0


@dataclass
class Finding:
    """One family's outcomes by engine, the default's executors, and the experiments it refuses.

    If the default is right, `further` has its outcomes for gradients, edges and so on.
    """

    family: str
    outcomes: dict[str, CheckResult] = field(default_factory=dict)
    executors: dict[str, str | None] = field(default_factory=dict)
    lacks: list[str] = field(default_factory=list)
    not_built: str = ""
    further: dict[str, CheckResult] = field(default_factory=dict)
    shortcuts: list[str] = field(default_factory=list)  # of the general executor

    @property
    def is_faulty(self) -> bool:
        outcomes = (self.outcomes | self.further).values()
        return any(each.verdict in ("wrong", "crashed") for each in outcomes)

    def __str__(self) -> str:
        if self.not_built:
            return f"{self.family}: not built ({self.not_built})"
        lines = [f"{self.family}: {' and '.join(self.executors) or 'no'} executor"]
        lines += [f"not packed, since {why}" for why in self.executors.values() if why]
        lines += [f"shortcuts: {label}" for label in _shortcuts(self)]
        lines += [f"lacks {', '.join(self.lacks)}"] if self.lacks else []
        for engine, (verdict, cause, _) in (self.outcomes | self.further).items():
            lines += [f"{engine} {verdict}: {cause}"] if verdict != "right" else []
        return "\n    ".join(lines)


def summary(findings: Sequence[Finding]) -> str:
    """A Markdown table of how many families had each verdict, by engine."""
    built = [finding for finding in findings if not finding.not_built]
    lines = [
        (
            f"Of {len(findings)} families in transformers {version('transformers')}, {len(built)} "
            "build and run as a tiny model.\n"
        ),
        f"| engine | {' | '.join(_VERDICTS)} | largest error where right, in logits |",
        "|---|--:|--:|--:|--:|--:|",
    ]
    rows = {f"`{engine}`": [finding.outcomes[engine] for finding in built] for engine in ENGINES}
    for finding in built:
        for name, outcome in finding.further.items():
            rows.setdefault(f"{name}, where `fast` is right", []).append(outcome)
    for name, outcomes in rows.items() if built else ():
        counts = Counter(outcome.verdict for outcome in outcomes)
        right = f"{counts['right']} ({counts['right'] / len(outcomes):.0%})"
        others = " | ".join(str(counts[verdict]) for verdict in _VERDICTS[1:])  # type: ignore[index]
        error = max(outcome.error for outcome in outcomes)
        lines.append(f"| {name} | {right} | {others} | {error:.0e} |")
    return "\n".join(lines)


def write_table(page: Path, findings: Sequence[Finding]) -> None:
    """Replace what the page has under "Results"."""
    introduction = page.read_text(encoding="utf-8").partition(_HEADING)[0]
    tables = [
        summary(findings),
        _grouped("by default", findings, _by_default),
        _grouped("the general executor's shortcuts, where it is the default", findings, _shortcuts),
        _grouped("also refused", findings, lambda finding: iter(finding.lacks)),
        _grouped("other experiments", findings, _further),
        _grouped("under `transformer_lens`", findings, _under_the_reference),
    ]
    page.write_text(introduction + _HEADING + "\n" + "\n\n".join(tables) + "\n", encoding="utf-8")


def _by_default(finding: Finding) -> Iterator[str]:
    if finding.not_built:
        yield (
            "not surveyed: its tiny model fails in transformers"
            f" ({finding.not_built.split(':')[0]})"
        )
    elif (outcome := finding.outcomes["fast"]).verdict == "right":
        yield f"right, on the {' or the '.join(finding.executors)} executor"
    else:
        yield f"{outcome.verdict}: {outcome.cause}"


def _shortcuts(finding: Finding) -> Iterator[str]:
    if "general" in finding.executors:
        yield ", ".join(finding.shortcuts) or "none"


def _further(finding: Finding) -> Iterator[str]:
    for name, (verdict, cause, _) in finding.further.items():
        if verdict != "right":
            # Without the size of an error, more families share a row.
            yield f"{name} {verdict}: {re.sub(r' by [0-9][^ ]*', '', cause)}"
        elif name == "edges":
            yield "edges right"


def _under_the_reference(finding: Finding) -> Iterator[str]:
    if finding.executors and (verdict := finding.outcomes["transformer_lens"].verdict) != "right":
        yield f"{verdict}, though right by default"


def _grouped(
    title: str, findings: Sequence[Finding], labels_of: Callable[[Finding], Iterator[str]]
) -> str:
    families: dict[str, list[str]] = defaultdict(list)
    for finding in findings:
        for label in labels_of(finding):
            families[label].append(finding.family)
    largest_first = sorted(families.items(), key=lambda row: -len(row[1]))
    rows = [f"| {label} | {len(names)} | {', '.join(names)} |" for label, names in largest_first]
    return "\n".join([f"| {title} | count | families |", "|---|--:|---|", *rows])
