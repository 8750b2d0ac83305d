"""The report's own words, for a first-time reader. A suite adds its own in its introduction."""

from gps_metrics.verdicts.record import Run

_TERMS = {
    "claim": "One measurement and the bound that it needs to meet, written as a test.",
    "holds, fails": "The measured value meets the bound, or does not.",
    "inconclusive": (
        "The claim could not be tested, because a precondition failed or an error stopped it."
    ),
    "(known)": (
        "The claim does not hold, and that is on record for this model, or published. It is not"
        " verified, but it does not turn the run red, unless --circuit-strict is given."
    ),
    "baseline, on record": (
        "An earlier run's results, kept so that this run can be compared with them."
    ),
    "95% CI": (
        "The interval of the mean, from resampling the items; single items spread more widely. "
        "CI low and CI high are its ends."
    ),
    "L6H7": "Attention head 7 of layer 6, both counted from 0.",
}


def terms_of(run: Run) -> dict[str, str]:
    """The suite's terms, and then those of ours that it has not defined."""
    suites = run.introduction.terms
    return suites | {term: meaning for term, meaning in _TERMS.items() if term not in suites}
