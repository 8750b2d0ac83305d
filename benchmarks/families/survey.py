"""Hold every engine to plain hooked passes, on a tiny random model of each causal family.

python -m benchmarks.families.survey [FAMILY ...] [--table=reports/families.md]
"""

import argparse
import sys
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from textwrap import shorten
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.utils import logging

from benchmarks.families.edges_and_gradients import edges, gradients
from benchmarks.families.flows import flows
from benchmarks.families.hooked import HookedModel
from benchmarks.families.long_texts import long_texts
from benchmarks.families.looking import direct, generation, lens
from benchmarks.families.prompts import INDEX, LEAST_EFFECT, PAIRS, TOLERANCE
from benchmarks.families.table import ENGINES, CheckResult, Finding, summary, write_table
from benchmarks.families.tiny_models import families, tiny_module, word_tokenizer
from gps_metrics import (
    AttnOut,
    CircuitError,
    Embed,
    Flow,
    Head,
    Key,
    Measurement,
    MlpOut,
    Model,
    Neuron,
    Prediction,
    Query,
    ResidPost,
    Value,
    ablate,
    attention,
    load_model,
    patch,
    path_patch,
    sweep,
)
from gps_metrics.data.sites import Site
from gps_metrics.engine.numerics.settings import measuring

_FURTHER_CHECKS = {"gradients": gradients, "edges": edges, "flows": flows, "long texts": long_texts}
_FURTHER_CHECKS |= {"lens": lens, "direct effects": direct, "generation": generation}


class Expected(NamedTuple):
    """For each pair: the logits of its corrupted prompt, its clean one, and then each patch."""

    sites: list[Head | ResidPost]
    logits: Tensor


def _expected(hooked: HookedModel, tokenizer: Callable[[str], dict[str, list[int]]]) -> Expected:
    sites: list[Head | ResidPost] = [ResidPost(layer).at("word") for layer in hooked.layers]
    for layer, (n_heads, _) in hooked.heads.items():
        sites += [Head(layer, 0).at("word"), Head(layer, n_heads - 1).at("last")]
    rows = []
    for pair in PAIRS:
        clean, corrupted = (tokenizer(str(p))["input_ids"] for p in (pair.clean, pair.corrupted))
        patched = [hooked.patched(site, INDEX[site.position], clean, corrupted) for site in sites]
        rows.append(torch.stack([hooked.logits(corrupted), hooked.logits(clean), *patched]))
    return Expected(sites, torch.stack(rows))


def _against_hooks(
    model: Model, hooked: HookedModel, expected: Callable[[], Expected]
) -> CheckResult:
    """All logits, unpatched and under a patch of each layer and of two heads in each."""
    seen: list[Tensor] = []

    def keep_logits(prediction: Prediction) -> float:
        seen.append(prediction.logits)
        return 0

    patch(model, PAIRS[:1], ResidPost(0), at="word", unit="raw")  # so that a refusal comes first
    heads = [Head(layer, n) for layer, (count, _) in hooked.heads.items() for n in range(count)]
    if extra := set(model.heads) - set(heads):
        return CheckResult("wrong", f"it has no head {min(map(str, extra))}")
    sites, logits = expected()
    sweep(model, PAIRS, sites, unit="raw", metric=keep_logits)
    if missing := set(heads) - set(model.heads):
        return CheckResult("wrong", f"model.heads lacks {min(map(str, missing))}")

    error = float((torch.stack(seen).view(logits.shape) - logits).abs().max())
    if not error <= TOLERANCE:
        return CheckResult("wrong", f"it is off by {error:.2g}")
    effects = (logits[:, 2:] - logits[:, :1]).abs().amax(dim=(0, 2))
    for kind in {type(site) for site in sites}:
        if effects[[isinstance(site, kind) for site in sites]].max() < LEAST_EFFECT:
            return CheckResult("wrong", f"no patch of a {kind.__name__} has an effect to compare")
    return CheckResult("right", error=error)


def _other_experiments(model: Model) -> dict[str, Callable[[Model], Measurement]]:
    """Those that have no version by hand here, and on which the engines must agree."""
    patched = partial(patch, pairs=PAIRS, at="word", unit="logits")
    sent = partial(path_patch, pairs=PAIRS, senders=ResidPost(0), at="last", unit="logits")
    edits: dict[Site | str, Any] = {ResidPost(1): torch.tanh, ResidPost(0).at("last"): torch.sin}
    experiments: dict[str, Callable[[Model], Measurement]] = {
        "Embed": partial(patched, sites=Embed()),
        "with_edits": lambda model: patched(model.with_edits(edits), sites=ResidPost(0)),
        "MlpOut": partial(patched, sites=MlpOut(1)),
        "Neuron": partial(patched, sites=[Neuron(1, neuron) for neuron in range(8)]),
    }
    if not model.heads:
        return dict(experiments)
    first, last = model.heads[0], model.heads[-1]
    receivers = [kind(last.layer, last.head) for kind in (Query, Key, Value)]
    return {
        **experiments,
        "AttnOut": partial(patched, sites=AttnOut(first.layer)),
        "attention": partial(attention, pairs=PAIRS, head=last, query="last", key="word"),
        "a flow": partial(patched, sites=Flow(first, "[start]")),
        "a block": partial(ablate, pairs=PAIRS, sites=Flow(last, "word", "last"), to="blocked"),
        "paths to the output": sent,
        "paths to heads": partial(sent, to=receivers),
    }


def _attempt(work: Callable[[], CheckResult]) -> CheckResult:
    try:
        return work()
    except CircuitError as refusal:
        cause = str(refusal).partition("since ")[2] or str(refusal)
        return CheckResult("refused", cause.rpartition(". ")[0])
    except Exception as error:
        return CheckResult("crashed", _first_line(error))


def _first_line(error: Exception) -> str:
    return shorten(f"{type(error).__name__}: {error}", 120)


def _compare_engines(model: Model, outcomes: dict[str, CheckResult]) -> list[str]:
    """Mark the engines that differ from the first to answer, and list what the default refuses."""
    refused = []
    for name, experiment in _other_experiments(model).items():
        answers: list[Measurement] = []
        for engine in ENGINES:
            outcome = _attempt(partial(_agrees, model.with_engine(engine), experiment, answers))
            if outcome.verdict in ("wrong", "crashed"):
                outcomes[engine] = outcome._replace(cause=f"{name}: {outcome.cause}")
            if outcome.verdict == "refused" and engine == "fast":
                refused.append(name)
    return refused


def _agrees(
    model: Model, experiment: Callable[[Model], Measurement], answers: list[Measurement]
) -> CheckResult:
    answers.append(experiment(model))
    error = (answers[-1] - answers[0]).largest
    return (
        CheckResult("right")
        if error <= TOLERANCE
        else CheckResult("wrong", f"it is off by {error:.2g}")
    )


def _shortcuts_of(model: Model) -> list[str]:
    """Those that the general executor takes with the survey's long prompts."""
    trials, longest = (
        model.backend.runner.executors.shortcut_trials,
        len(model.backend.encode(PAIRS)[1].prompt("clean")),
    )
    counts = range(1, len(trials.layers.outputs) + 1)
    with measuring(model.module, gradients=True):
        shortcuts = trials.shortcuts(longest)
        caches = shortcuts.caches(gradients=False)
        skipped = shortcuts.skips(counts, after_cache=caches)
        skips_any_count = all(skipped[count] == count for count in counts)
        is_taken = {
            "cache": shortcuts.caches(gradients=True),
            "cache but not for gradients": caches and not shortcuts.caches(gradients=True),
            "layers": skips_any_count,
            "some layers": any(skipped.values()) and not skips_any_count,
            "padding": shortcuts.pads(),
        }
    return [name for name in is_taken if is_taken[name]]


def examine(family: str) -> Finding:
    """What each engine makes of a tiny random model of that family."""
    try:
        module = tiny_module(family)
        hooked = HookedModel(module)
    except Exception as error:
        return Finding(family, not_built=_first_line(error))
    tokenizer = word_tokenizer()
    expected = cache(partial(_expected, hooked, tokenizer))
    loaded = cache(partial(load_model, module, tokenizer))

    def on(engine: str) -> CheckResult:
        return _against_hooks(loaded().with_engine(engine), hooked, expected)

    outcomes = {"fast": _attempt(partial(on, "fast"))}
    is_right = outcomes["fast"].verdict == "right"
    executors = dict(loaded().executors) if is_right else {}
    outcomes |= {engine: _attempt(partial(on, engine)) for engine in ENGINES if engine != "fast"}
    lacks = _compare_engines(loaded(), outcomes) if is_right else []
    checks = _FURTHER_CHECKS.items() if is_right else ()
    further = {name: _attempt(partial(check, loaded(), hooked)) for name, check in checks}
    shortcuts = _shortcuts_of(loaded()) if is_right else []
    return Finding(family, outcomes, executors, lacks, further=further, shortcuts=shortcuts)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("family", nargs="*", help="a model type, such as llama (default: all)")
    parser.add_argument("--table", type=Path, help="a Markdown page whose results to rewrite")
    options = parser.parse_args()
    if unknown := set(options.family) - set(families()):
        parser.error(f"transformers has no causal family {min(unknown)}")
    if options.family and options.table:
        parser.error("--table is for the whole survey, so name no family")
    warnings.simplefilter("ignore")
    logging.set_verbosity_error()

    findings = []
    for family in options.family or families():
        findings.append(examine(family))
        print(findings[-1], flush=True)
    print(summary(findings))
    if options.table:
        write_table(options.table, findings)
    sys.exit(any(finding.is_faulty for finding in findings))


if __name__ == "__main__":
    main()
