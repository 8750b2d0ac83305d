"""Before an accelerator is trusted, a tiny model must give there what it gives on the CPU.

An executor's own checks compare a device with itself, and so pass where a kernel is always wrong.
"""

import copy
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, Gemma3TextConfig

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Head, MlpOut, ResidPost
from gps_metrics.engine.executors.trials import DEVICES
from gps_metrics.engine.numerics.unembedding import logits_of
from gps_metrics.engine.request import FINAL_STATE, Edit, Needs, Readout, Request, Runs
from gps_metrics.engine.runner import Runner

_TARGET, _SOURCE = (3, 4, 5, 6, 7, 8, 9, 10, 11, 12), (3, 4, 5, 15, 14, 13, 12, 6, 11, 7)
_SITES, _PATCHED = (Head(1, 2), MlpOut(0), ResidPost(1)), [4, 5, 7]
_N_TOKENS = 16


def require_like_the_cpu(devices: Iterable[torch.device | str | int], dtype: torch.dtype) -> None:
    """Raise a `CircuitError` unless each accelerator among them agrees with the CPU."""
    for device in dict.fromkeys(map(torch.device, devices)):
        if device.type not in ("cpu", "meta"):
            _compare(device, dtype)


def tiny_gemma(n_tokens: int, dtype: torch.dtype) -> Any:
    """A random Gemma-3 on the CPU, always the same. The caller's random state stays as it is."""
    config = Gemma3TextConfig(
        vocab_size=n_tokens,
        hidden_size=64,
        intermediate_size=64,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        num_hidden_layers=3,
        layer_types=["sliding_attention", "sliding_attention", "full_attention"],
        sliding_window=3,
        initializer_range=0.2,
        tie_word_embeddings=False,
    )
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(0)  # `torch.manual_seed` would seed the GPUs too
        return AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager")


@cache  # of those that pass
def _compare(device: torch.device, dtype: torch.dtype) -> None:
    subject = f'The device "{device}" cannot be trusted in {str(dtype).removeprefix("torch.")}'
    remedy = 'Use device="cpu" (--circuit-device=cpu), or another version of torch.'
    module = tiny_gemma(_N_TOKENS, dtype)
    expected = _results(copy.deepcopy(module))
    try:
        results = _results(module.to(device))
    except (CircuitError, RuntimeError, TypeError) as error:
        fact = str(error).partition("\n")[0].partition(". ")[0].rstrip(".")
        raise CircuitError(f"{subject}: a trial fails there ({fact}). {remedy}") from error
    allowed = DEVICES.allowed(dtype)
    for name, values in results.items():
        if not (share := DEVICES.error(values, expected[name])) <= allowed:
            raise CircuitError(
                f"{subject}: a tiny random model's {name} differ from the CPU's by {share:.1%},"
                f" where rounding explains {allowed:.1%}. {remedy}"
            )


def _results(module: Any) -> dict[str, Tensor]:
    """On the CPU and by name, what the packed and the general executor give."""
    runner = Runner(module, "a tiny random model", str(module.device), _TARGET)
    readouts = [Readout(FINAL_STATE, range(_PATCHED[0], len(_TARGET)))]

    def logits(runs: Runs, *patches: list[Edit]) -> Tensor:
        """[patch, token, vocabulary]"""
        answers = runs.answer([Request(_TARGET, readouts, edits) for edits in patches])
        return logits_of(runner.executors.probe, torch.stack([states for (states,) in answers]))

    def work(runs: Runs, _: list[int]) -> list[tuple[Tensor, ...]]:
        edits = [Edit(site, _PATCHED, runs.read(_SOURCE, site, _PATCHED)) for site in _SITES]
        plain, *patched = logits(runs, [], *([edit] for edit in edits))
        added = torch.zeros_like(runs.read(_TARGET, _SITES[0], _PATCHED)).requires_grad_()
        (moved,) = logits(runs, [Edit(_SITES[0], _PATCHED, added, adds=True)])
        (gradient,) = torch.autograd.grad(moved[:, 0].sum(), added)
        return [(plain, torch.stack(patched) - plain, gradient)]

    by_engine = [
        runner.run(engine, [[_TARGET, _SOURCE]], Needs(_SITES, gradients=True), work)[0]
        for engine in ("fast", "general")
    ]
    names = "logits", "effects of patches", "gradients"
    return {
        name: torch.stack([each.detach().float().cpu() for each in both])
        for name, *both in zip(names, *by_engine, strict=True)
    }
