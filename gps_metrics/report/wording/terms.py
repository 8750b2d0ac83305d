"""The report's own words, for a first-time reader. A suite adds its own in its introduction."""

import re
from collections.abc import Iterator
from typing import Any

from gps_metrics.verdicts.record import Run

_ON_EVERY_PAGE = {
    "claim": "One measurement and the bound that it needs to meet, written as a test.",
    "holds, fails": "The measured value meets the bound, or does not.",
    "inconclusive": (
        "The claim could not be tested, because a precondition failed or an error stopped it."
    ),
    "(known)": (
        "The claim does not hold, and the suite lists it as a known miss on this model, or that is"
        " published. It is not verified, but it does not turn the run red, unless --circuit-strict"
        " is given."
    ),
    "baseline, on record": (
        "An earlier run's results, kept so that this run can be compared with them."
    ),
    "95% CI": (
        "The range in which the value would lie over many more items like these, with 95%"
        " confidence; single items spread more widely. CI low and CI high are its ends."
    ),
    "token": "A word or a piece of one, as the model reads it. The last one predicts the answer.",
    "layer, head, MLP": (
        "A model is a stack of layers. In each, attention heads move information between tokens,"
        " and then an MLP, a small network, works on each token alone."
    ),
    "L6H7": "Attention head 7 of layer 6, both counted from 0.",
    "BOS": "A token that marks the start of a text, and that some models have before each prompt.",
    "engine, executor": (
        "Which of this library's ways of running a model was used. All give the same numbers."
    ),
    "bfloat16, float32": "How finely the model's numbers are stored. float32 is the finer.",
}
_FIRST_WITH_STUDENTS_INTERVALS = 3  # a method version
_OLD_INTERVALS = " This run's are from a percentile bootstrap, which is too narrow for few items."
# Each is given if the pattern occurs in the run's texts.
_WHERE_USED = [
    ("instrument", "instrument", "A claim about the measuring tool, which holds on any model."),
    (
        "logits",
        "logit",
        "The model's scores for the next token. A difference of 1 makes one answer 2.7 times as"
        " probable as the other. The logit difference is the answer's less the foil's.",
    ),
    ("answer, foil", "logit difference", "The right continuation of a prompt, and a wrong one."),
    (
        "surprisal, bits",
        "surprisal|^bits$",
        "How little the model expected some words. Each bit more halves their probability.",
    ),
    (
        "share, points",
        "^share$",
        "A percentage. An effect's is of the gap between two scores: 0% is no effect, and 100% is"
        " all of it. The change in a percentage is given in points.",
    ),
    ("abs", "^abs$", "The size of the value, whatever its sign."),
    ("activation", "activation|patch|ablat", "The numbers that a part of the model computes."),
    (
        "patch",
        "[Pp]atch|from .+ into",
        "Run one prompt with some activations copied from another, and see how its score moves.",
    ),
    (
        "clean, corrupted",
        "clean|corrupted",
        "A prompt that shows the behaviour, and its counterpart that does not.",
    ),
    (
        "ablate",
        "[Aa]blat",
        "Switch a part off, by setting its output to zero, to its mean, or to its value on another"
        " prompt. The last is called resampling.",
    ),
    (
        "path",
        r"\bpaths?\b",
        "A route from one part to a later one. A direct path passes through no other part.",
    ),
    (
        "circuit",
        "a circuit of|left with",
        "Some of the model's heads and MLPs (nodes), or of the connections between them (edges)."
        " It is faithful if it does the task with all else ablated. The empty one has no parts.",
    ),
    (
        "snapshot, tolerance",
        "^snapshot$",
        "A set of values that is held to the baseline, and how far each may move from it.",
    ),
    ("residual stream, L5resid", r"L\d+resid|residual", "All that a layer, here 5, passes on."),
    ("L5attn", r"L\d+attn", "What all of layer 5's heads together add to the residual stream."),
    ("L5mlp", r"L\d+mlp\b", "What layer 5's MLP adds to the residual stream."),
    ("L5mlp_in", r"L\d+mlp_in", "What layer 5's MLP reads."),
    ("L5mlp_hidden", r"L\d+mlp_hidden", "All the neurons inside layer 5's MLP."),
    ("L5N12", r"L\d+N\d+", "Neuron 12 inside layer 5's MLP."),
    (
        "L6H7q, L6H7k, L6H7v",
        r"L\d+H\d+[qkv]|quer(y|ies)",
        "That head's three inputs. Queries and keys decide where it looks, and values are what it"
        " then copies.",
    ),
    ("L5resid:name", r"L\d+\w+:\w", "One named direction within that site's activations."),
    ("L5resid:f12", r":(f\d+|features)\b", "Feature 12 of a sparse autoencoder of that site."),
    (
        "interchange accuracy",
        "interchange accuracy",
        "The share of pairs in which a patch makes the model prefer the other prompt's answer.",
    ),
    (
        "direct effect",
        "direct effect of",
        "What a part adds to the logit difference by itself, and not by changing later parts.",
    ),
    (
        "logit lens",
        "logit lens",
        "What the model would predict if it ended at an earlier layer.",
    ),
    ("embed, output", r"\bembed\b|->output", "What enters the first layer, and leaves the last."),
    (
        "L6H7@last",
        r"(L\d+\w+|embed)@",
        'That part at one position. At "all", it is at every token.',
    ),
    ("L6H7->L9H9q", r"\w->(L\d|output)", "An edge: what one part writes, as a later one reads it."),
]
_ESTIMATE = "Found from gradients, and not by running the intervention. It can be off by half."
_IN_SAMPLE = (
    "Measured on pairs that the circuit or direction was chosen on. It fits those better than new"
    " ones."
)
_NULL_RUN = (
    "The suite was run on the model's architecture with random weights. A finding that holds there"
    " does not depend on anything that the model learned."
)


def terms_of(run: Run) -> dict[str, str]:
    """The suite's terms, and then those of ours that it has not defined."""
    ours = ({"null run": _NULL_RUN} if run.provenance.null else {}) | _ON_EVERY_PAGE
    if run.provenance.methods < _FIRST_WITH_STUDENTS_INTERVALS:
        ours["95% CI"] += _OLD_INTERVALS
    said = run.model_dump(include={"claims", "introduction", "warnings"})
    texts = "\n".join(set(_texts_in(said)))
    for term, pattern, meaning in _WHERE_USED:
        if re.search(pattern, texts, re.MULTILINE):
            ours[term] = meaning
    if any(claim.estimated for claim in run.claims) or "(estimate)" in texts:
        ours["(estimate)"] = _ESTIMATE
    if any(claim.in_sample for claim in run.claims):
        ours["(in sample)"] = _IN_SAMPLE
    suites = run.introduction.terms
    return suites | {term: meaning for term, meaning in ours.items() if term not in suites}


def _texts_in(data: Any) -> Iterator[str]:
    if isinstance(data, str):
        yield data
    elif isinstance(data, dict | list | tuple):
        for part in data.values() if isinstance(data, dict) else data:
            yield from _texts_in(part)
