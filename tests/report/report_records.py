"""Records made by hand, so that a test of a view needs no run."""

from gps_metrics.verdicts.record import Bound, ClaimRecord, Provenance, Run, StimulusSet


def claim_of(name="claim", **fields):
    """By default, a finding that holds."""
    facts = {"id": name, "title": "", "test": "", "model": None, "kind": "finding"}
    facts |= {"verdict": "holds", "value": 1, "bound": Bound(op=">", value=0)}
    return ClaimRecord(**facts | fields)


def run_of(claims, models=(), command="pytest", **fields):
    made = {"stimuli": StimulusSet(), "seed": 0, "versions": {}, "started": "", "seconds": 0}
    provenance = Provenance(models=list(models), command=command, **made)
    return Run(provenance=provenance, claims=claims, **fields)
