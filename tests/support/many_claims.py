"""Many cases as the claims of one run, since starting pytest costs more than judging a claim.

A claim whose `expected` is false turns its run red, as the law of a run checks.
"""

from textwrap import dedent

from support.suite import run


def run_each(pytester, bodies, *args, before="", fixtures="claim"):
    """Run a test for each one-line body, or for each (decorators, body), after the source `before`.

    Gives the outcome, and each one's claim.
    """
    source = dedent(before)
    for number, case in enumerate(bodies):
        decorators, body = ("", case) if isinstance(case, str) else case
        source += f"\n{decorators}\ndef test_{number}({fixtures}):\n    {body}\n"
    outcome = run(pytester, *args, source=source)
    return outcome, {case: outcome.claims[f"test_{number}"] for number, case in enumerate(bodies)}


def field_of(claims, name):
    return {case: claim[name] for case, claim in claims.items()}


def views_of(pytester, outcome):
    """The terminal's output, the summary and the page."""
    files = [pytester.path / "out" / name for name in ("summary.md", "report.html")]
    return [outcome.output, *(file.read_text() for file in files)]
