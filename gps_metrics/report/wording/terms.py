"""The report's own words, for a first-time reader. A suite adds its own in its introduction."""

from gps_metrics.verdicts.record import Run

_TERMS = {
    "null run": (
        "The suite was run on the model's architecture with random weights. A finding that"
        " holds there does not depend on anything that the model learned."
    ),
    "claim": ("One measurement and the bound that it needs to meet, written as a test."),
    "holds, fails": "The measured value meets the bound, or does not.",
    "inconclusive": (
        "The claim could not be tested, because a precondition failed or an error stopped it."
    ),
    "(known)": (
        "The claim does not hold, and the suite lists it as a known miss on this model, or"
        " that is published. It is not verified, but it does not turn the run red, unless"
        " --circuit-strict is given."
    ),
    "baseline, on record": (
        "An earlier run's results, kept so that this run can be compared with them."
    ),
    "95% CI": (
        "The range in which the value would lie over many more items like these, with 95%"
        " confidence; single items spread more widely. CI low and CI high are its ends."
    ),
    "token": ("A word or a piece of one, as the model reads it. The last one predicts the answer."),
    "layer, head, MLP": (
        "A model is a stack of layers. In each, attention heads move information between"
        " tokens, and then an MLP, a small network, works on each token alone."
    ),
    "L6H7": "Attention head 7 of layer 6, both counted from 0.",
    "BOS": (
        "A token that marks the start of a text, and that some models have before each prompt."
    ),
    "engine, executor": (
        "Which of this library's ways of running a model was used. All give the same numbers."
    ),
    "bfloat16, float32": ("How finely the model's numbers are stored. float32 is the finer."),
    "instrument": "A claim about the measuring tool, which holds on any model.",
    "logits": (
        "The model's scores for the next token. A difference of 1 makes one answer 2.7 times"
        " as probable as the other. The logit difference is the answer's less the foil's."
    ),
    "answer, foil": "The right continuation of a prompt, and a wrong one.",
    "nats": (
        "The unit of KL divergence, which says how far one prediction of the next token lies from"
        " another. 0 is no difference."
    ),
    "surprisal, bits": (
        "How little the model expected some words. Each bit more halves their probability."
    ),
    "share, points": (
        "A percentage. An effect's is of the gap between two scores: 0% is no effect, and"
        " 100% is all of it. The change in a percentage is given in points."
    ),
    "abs": "The size of the value, whatever its sign.",
    "snapshot, tolerance": (
        "A set of values that is held to the baseline, and how far each may move from it."
    ),
    "(estimate)": (
        "Found from gradients, and not by running the intervention. It can be off by half."
    ),
    "(in sample)": (
        "Measured on pairs that the circuit or direction was chosen on. It fits those better"
        " than new ones."
    ),
}
# What a method or a name may say. The page has these folded away, for look-up.
_GLOSSARY = {
    "activation": "The numbers that a part of the model computes.",
    "patch": (
        "Run one prompt with some activations copied from another, and see how its score moves."
    ),
    "clean, corrupted": ("A prompt that shows the behaviour, and its counterpart that does not."),
    "ablate": (
        "Switch a part off, by setting its output to zero, to its mean, or to its value on"
        " another prompt. The last is called resampling."
    ),
    "path": ("A route from one part to a later one. A direct path passes through no other part."),
    "circuit": (
        "Some of the model's heads and MLPs (nodes), or of the connections between them"
        " (edges). It is faithful if it does the task with all else ablated. The empty one has"
        " no parts."
    ),
    "residual stream, L5resid": "All that a layer, here 5, passes on.",
    "L5attn": ("What all of layer 5's heads together add to the residual stream."),
    "L5mlp": "What layer 5's MLP adds to the residual stream.",
    "L5mlp_in": "What layer 5's MLP reads.",
    "L5mlp_hidden": "All the neurons inside layer 5's MLP.",
    "L5N12": "Neuron 12 inside layer 5's MLP.",
    "L6H7q, L6H7k, L6H7v": (
        "That head's three inputs. Queries and keys decide where it looks, and values are"
        " what it then copies."
    ),
    "L5resid:name": "One named direction within that site's activations.",
    "L5resid:f12": "Feature 12 of a sparse autoencoder of that site.",
    "interchange accuracy": (
        "The share of pairs in which a patch makes the model prefer the other prompt's answer."
    ),
    "direct effect": (
        "What a part adds to the logit difference by itself, and not by changing later parts."
    ),
    "logit lens": ("What the model would predict if it ended at an earlier layer."),
    "embed, output": "What enters the first layer, and leaves the last.",
    "L6H7@last": 'That part at one position. At "all", it is at every token.',
    "L6H7->L9H9q": "An edge: what one part writes, as a later one reads it.",
}
_FIRST_WITH_STUDENTS_INTERVALS = 3  # a method version
_OLD_INTERVALS = " This run's are from a percentile bootstrap, which is too narrow for few items."


def terms_of(run: Run) -> dict[str, str]:
    """The suite's terms, and then those of ours that apply to the run."""
    claims = run.claims
    units = {claim.unit for claim in claims}
    units |= {unit for claim in claims for each in claim.attachments for unit in each.shown_units}
    applies = {
        "null run": run.provenance.null,
        "inconclusive": any(claim.verdict == "inconclusive" for claim in claims),
        "(known)": any(claim.known for claim in claims),
        "instrument": any(claim.kind == "instrument" for claim in claims),
        "logits": "logits" in units,
        "answer, foil": "logits" in units,
        "surprisal, bits": "bits" in units,
        "nats": "nats" in units,
        "share, points": "share" in units,
        "abs": any(claim.bound and claim.bound.of == "abs" for claim in claims),
        "snapshot, tolerance": any(claim.is_snapshot for claim in claims),
        "(estimate)": any(claim.estimated for claim in claims),
        "(in sample)": any(claim.in_sample for claim in claims),
    }
    ours = {term: meaning for term, meaning in _TERMS.items() if applies.get(term, True)}
    if run.provenance.methods < _FIRST_WITH_STUDENTS_INTERVALS:
        ours["95% CI"] += _OLD_INTERVALS
    return run.introduction.terms | _without(ours, run.introduction.terms)


def glossary_of(run: Run) -> dict[str, str]:
    """The words of methods and the names of sites, but for those that the run's terms explain."""
    # A figure may show estimates though no claim rests on one.
    return _without(_GLOSSARY | {"(estimate)": _TERMS["(estimate)"]}, terms_of(run))


def _without(terms: dict[str, str], explained: dict[str, str]) -> dict[str, str]:
    return {term: meaning for term, meaning in terms.items() if term not in explained}
