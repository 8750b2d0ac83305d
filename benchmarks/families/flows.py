"""Flows, held to hooked passes of whole heads, and blocking to the arithmetic of a softmax."""

from benchmarks.families.edges_and_gradients import logit_difference, tokens_of
from benchmarks.families.hooked import HookedModel
from benchmarks.families.prompts import INDEX, LEAST_EFFECT, PAIRS, TOLERANCE
from benchmarks.families.table import CheckResult
from gps_metrics import Flow, Head, Model, ablate, activations, attention, patch

# All that each target can see. A head of the last layer has an effect only at the last token.
_SOURCES = {"word": ("[start]", "[word]"), "last": ("[start]", "[word]", "[last]")}


def flows(model: Model, hooked: HookedModel) -> CheckResult:
    """For a head in each layer, on short and long prompts."""
    if not model.heads:
        return CheckResult("refused", "it has no heads")
    errors, effects = [], []
    for head in [head for head in model.heads if head.head == 1]:
        for target, sources in _SOURCES.items():
            into_target = [Flow(head, source, target) for source in sources]
            patched = patch(model, PAIRS, into_target, unit="raw")
            effects.append(patched.largest)
            for pair, scores in zip(PAIRS, patched.scores.values(), strict=True):
                logits = hooked.patched(head, INDEX[target], *tokens_of(model, pair))
                errors.append(abs(scores.patched - logit_difference(model, logits)))
        errors.append(_error_of_blocking(model, head))
    if max(effects) < LEAST_EFFECT:
        return CheckResult("wrong", "no head's flows have an effect to compare")
    if not all(error <= TOLERANCE for error in errors):
        return CheckResult("wrong", f"it is off by {max(errors):.2g}")
    return CheckResult("right", error=max(errors))


def _error_of_blocking(model: Model, head: Head) -> float:
    """Without one key, the others' weights grow by 1 / (1 - its weight)."""
    flow, whole = Flow(head, "word", "last"), head.at("last")
    seen = activations(model, PAIRS, [flow, whole])
    weights = attention(model, PAIRS, head, query="last", key="word").by_item.values()
    rest = (seen[whole] - seen[flow]) / (1 - seen[flow].new_tensor(list(weights))[:, None])
    blocked, expected = (
        ablate(model, PAIRS, flow, to="blocked"),
        ablate(model, PAIRS, whole, to=rest),
    )
    return (blocked - expected).largest
