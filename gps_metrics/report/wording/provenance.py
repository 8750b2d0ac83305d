"""How a run was made, and how to make it again."""

import shlex

from gps_metrics.data.checkpoints import FINAL
from gps_metrics.data.model_names import ModelName
from gps_metrics.verdicts.record import ModelRecord, Run

# With a value: the first would overwrite what the run wrote, and the rest are spelt out anew.
_LEFT_OUT: tuple[str, ...] = ("--circuit-report", "--circuit-model", "--circuit-dtype")
_JUNIT = ("--junitxml", "--junit-xml")
_SWITCHES_LEFT_OUT = ("--snapshot-update", "--circuit-resume")


def repeat_command(run: Run, only: ModelRecord | None = None) -> str:
    """The run's command, with the models, revisions and dtype that its defaults came to."""
    if run.provenance.history:
        return run.provenance.command
    models = [only] if only else [model for model in run.provenance.models if not model.deleted]
    try:
        words = shlex.split(run.provenance.command)
    except ValueError:  # edited by hand
        return run.provenance.command
    dtypes = {model.dtype for model in models if model.dtype}
    left_out = _LEFT_OUT if len(dtypes) == 1 else _LEFT_OUT[:-1]
    left_out += _JUNIT if only else ()  # which is the whole run's
    kept = [
        word
        for before, word in zip(["", *words], words, strict=False)
        if word.partition("=")[0] not in (*left_out, *_SWITCHES_LEFT_OUT) and before not in left_out
    ]
    pinned = [f"--circuit-model={_pinned(model)}" for model in models]
    pinned += [f"--circuit-dtype={dtype}" for dtype in dtypes if len(dtypes) == 1]
    return shlex.join([*kept[:1], *pinned, *kept[1:]])


def _pinned(model: ModelRecord) -> str:
    revision = FINAL if model.final else model.revision
    source = model.source + (f"@{revision}" if revision else "")
    return (
        source
        if source and ModelName.parse(source).name == model.name
        else f"{model.name}={source}"
    )


def facts(run: Run) -> dict[str, str]:
    made = run.provenance
    minutes = f"{made.seconds:.0f} s" if made.seconds < 120 else f"{made.seconds / 60:.1f} min"
    return {
        "its latest run started"
        if made.history
        else "started": f"{made.started}, and took {minutes}",
        "stimuli": made.stimuli.name + (f", hash {made.stimuli.hash}" if made.stimuli.hash else ""),
        **({"commit of the suite": made.commit} if made.commit else {}),
        "seed": str(made.seed),
        "method version": str(made.methods),
        "versions": _versions(made.versions),
    }


def facts_of(model: ModelRecord) -> dict[str, str]:
    by_label = {
        "source": model.source,
        "revision": model.revision,
        "step": model.step is not None and str(model.step),
        "measured in the run of": model.kept_from,
        "stimuli": model.stimuli and model.stimuli.name,
        "weights": model.null and "random, from the run's seed",
        "fingerprint of the weights": model.fingerprint,
        "LoRA merged into": model.base,
        "loaded by": model.by_hook and "the project's pytest_circuit_load_model",
        "shape": model.shape and str(model.shape),
        "run as": model.dtype and f"{model.dtype} on {model.device}, {model.engine} engine",
        "executors": ", ".join(model.executors),
        "BOS": model.bos is not None and ("added" if model.bos else "not added"),
        "baseline": model.baseline,
        "its own versions" if model.kept_from else "its worker's versions": _versions(
            model.versions
        ),
    }
    return {name: value for name, value in by_label.items() if value}


def _versions(versions: dict[str, str]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
