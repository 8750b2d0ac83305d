"""Check in seconds that this machine can run these models, before any weights are downloaded."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.utils import logging

from gps_metrics import CircuitError, Head, Pair, ResidPost, load_model, sweep
from gps_metrics.data.checkpoints import models_in
from gps_metrics.data.model_names import ModelName, is_path
from gps_metrics.engine.text.tokens import require_vocabulary
from gps_metrics.loading.device_check import require_like_the_cpu, tiny_gemma
from gps_metrics.loading.hardware import allowed_devices, choose_device, choose_dtype
from gps_metrics.loading.load import LoadEstimate, load_estimate
from gps_metrics.loading.load_errors import one_message, refusal_by_the_hub
from gps_metrics.loading.placement import gigabytes, place, weight_bytes

# The oldest NVIDIA driver that runs each major version of CUDA.
_DRIVER_FOR = {"12": 525, "13": 580}
_ROUNDING = {torch.float32: 1e-3, torch.bfloat16: 0.3}  # logits


def main(arguments: Sequence[str] | None = None) -> int:
    """Print a line for each check, with the remedy for each that fails. Gives the exit code."""
    parser = argparse.ArgumentParser(prog="python -m gps_metrics.preflight", description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="a Hugging Face id or a folder")
    parser.add_argument("--device", help="as --circuit-device")
    parser.add_argument("--dtype", help="as --circuit-dtype")
    options = parser.parse_args(arguments)
    logging.disable_progress_bar()
    plans: dict[str, LoadEstimate] = {}

    has_device = _passes("device", partial(_check_device, options.device))
    passed = [
        has_device,
        has_device and _passes("engines", partial(_check_engines, options.device, options.dtype)),
    ]
    device = choose_device(options.device if has_device else "cpu")
    for model in options.models:
        passed.append(
            _passes(
                f"access to {model}", partial(_check_access, model, options.dtype, device, plans)
            )
        )
        if has_device and model in plans:
            passed.append(
                _passes(f"memory for {model}", partial(_check_memory, plans[model], options.device))
            )
    if plans:
        passed.append(_passes("disk", partial(_check_disk, list(plans.values()))))
    print(
        "Ready."
        if all(passed)
        else "Not ready. Mend that, and check again: some checks depend on others."
    )
    return 0 if all(passed) else 1


def _passes(subject: str, check: Callable[[], str]) -> bool:
    try:
        print(f"ok      {subject}: {check()}", flush=True)
    except CircuitError as error:
        print(f"FAILED  {subject}: {error}", flush=True)
        return False
    return True


def _check_device(named: str | None) -> str:
    try:
        device = choose_device(named)
    except CircuitError as error:
        remedy = _cuda_remedy() if "cuda" in (named or "cuda") else None
        raise CircuitError(remedy or str(error)) from None
    name = f" ({torch.cuda.get_device_name(device)})" if device.type == "cuda" else ""
    return f"torch {torch.__version__} computes on {device}{name}"


def _cuda_remedy() -> str | None:
    """What is wrong between torch's build and the driver, if that is the trouble."""
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is built without CUDA. Install a CUDA build of it."
    driver, needed = _driver_version(), _DRIVER_FOR.get(torch.version.cuda.partition(".")[0], 0)
    if driver is None:
        return (
            f"nvidia-smi is missing, or finds no driver. Install NVIDIA's driver, version {needed}"
            " or later."
        )
    if driver < needed:
        return (
            f"torch is built for CUDA {torch.version.cuda}, which needs driver {needed}, and this"
            f" machine has {driver}. Upgrade the driver, or install torch from the index for an"
            " older CUDA, such as https://download.pytorch.org/whl/cu126."
        )
    return None


def _driver_version() -> int | None:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return int(subprocess.check_output(query, text=True, timeout=30).partition(".")[0])
    except (OSError, subprocess.SubprocessError, ValueError):
        return None


def _check_engines(device: str | None, dtype: str | None) -> str:
    """Load a tiny random Gemma-3 as any model is loaded, and patch it under each engine."""
    precision = choose_dtype(dtype, choose_device(device))
    require_like_the_cpu([choose_device(device)], precision)
    pair, sites = Pair("a b c d e", "a c b e d", " a", " b"), [Head(1, 0), ResidPost(0)]
    try:
        with tempfile.TemporaryDirectory() as folder:
            _save_tiny_gemma(folder, precision)
            model = load_model(folder, dtype=precision, device=device)
            fast, reference = (
                sweep(model.with_engine(name), [pair], sites, at="last", unit="logits")
                for name in ("fast", "transformer_lens")
            )
    except Exception as error:
        fact = str(error.__cause__ or error).partition("\n")[0].rstrip(".")
        remedy = (
            "Reinstall the pinned packages"
            if shutil.which("gcc")
            else "Install gcc, with which torch compiles kernels"
        )
        raise CircuitError(
            f"a tiny Gemma-3 does not run ({fact}). {remedy}, and check that the device is free."
        ) from None
    if why_not_packed := model.executors.get("general"):
        raise CircuitError(
            f"a tiny Gemma-3 cannot be packed, since {why_not_packed}, so the study would take many"
            " times as long. Reinstall the pinned packages, or try another build of torch."
        )
    difference = max((fast[site] - reference[site]).largest for site in sites)
    effect = max(measured.largest for measured in reference.values())
    if not difference <= _ROUNDING[precision] < effect:
        raise CircuitError(
            f"on a tiny Gemma-3 the engines differ by {difference:.2g} logits, where the effect is"
            f" {effect:.2g}. Try --dtype=float32, or another build of torch."
        )
    return f"both agree on a tiny random Gemma-3 in {model.dtype}, within {difference:.1g} logits"


def _save_tiny_gemma(folder: str, dtype: torch.dtype) -> None:
    words = ["<unk>", *(f"▁{letter}" for letter in "abcde")]
    core = Tokenizer(
        models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="<unk>")
    )
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>").save_pretrained(folder)
    tiny_gemma(len(words), dtype).save_pretrained(folder)


def _check_access(
    model: str, dtype: str | None, device: torch.device, plans: dict[str, LoadEstimate]
) -> str:
    (*_, newest), _ = models_in(ModelName.parse(model))  # a Trainer's checkpoints are alike
    planned = plans[model] = load_estimate(newest.source, dtype, device)
    if is_path(planned.weights_from):
        return _check_folder(planned.weights_from)
    if refusal := refusal_by_the_hub(planned.weights_from):
        raise CircuitError(refusal)
    return "its config is read, and the Hub does not refuse its weights"


def _check_folder(name: str) -> str:
    folder = Path(name).expanduser()
    if not any(file.suffix in (".safetensors", ".bin") for file in folder.iterdir()):
        raise CircuitError(
            "it has no weights. The folder should hold the whole output of save_pretrained."
        )
    with one_message(name):
        require_vocabulary(AutoTokenizer.from_pretrained(folder), name)
    return "it has a config, weights and a tokenizer"


def _check_memory(planned: LoadEstimate, device: str | None) -> str:
    placed = place(planned.weights_from, planned.skeleton, allowed_devices(device))
    where = f"{len(set(placed.values()))} GPUs" if isinstance(placed, dict) else placed
    size = weight_bytes(planned.skeleton)
    return f"its {gigabytes(size)} fit on {where}" if size else "not checked, since it is quantised"


def _check_disk(plans: Sequence[LoadEstimate]) -> str:
    cache = Path(constants.HF_HUB_CACHE)
    from_the_hub = {
        each.weights_from: each
        for each in plans
        if each.skeleton and not is_path(each.weights_from)
    }
    needed = sum(_bytes_to_fetch(each, cache) for each in from_the_hub.values())
    free = shutil.disk_usage(
        next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())
    ).free
    facts = (
        f"{gigabytes(needed)} are still to be downloaded, and {cache} has {gigabytes(free)} free"
    )
    if needed > free:
        raise CircuitError(f"{facts}. Free some space, or set HF_HOME to a larger disk.")
    return facts


def _bytes_to_fetch(planned: LoadEstimate, cache: Path) -> int:
    stored = (
        sum(weight.numel() for weight in planned.skeleton.parameters()) * planned.stored.itemsize
    )
    snapshots = (
        cache / repo_folder_name(repo_id=planned.weights_from, repo_type="model") / "snapshots"
    )
    cached = [
        sum(file.stat().st_size for file in each.glob("*.safetensors"))
        for each in snapshots.glob("*")
    ]
    return max(0, stored - max(cached, default=0))


if __name__ == "__main__":
    sys.exit(main())
