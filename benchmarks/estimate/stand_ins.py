"""A model on the meta device, and stand-ins for the library's checks that need real values."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from benchmarks.estimate.counter import Counter
from gps_metrics import Model, load_model, surprisal
from gps_metrics.engine import backend, runner
from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.backend import Backend
from gps_metrics.engine.executors import checked
from gps_metrics.engine.executors.edges import executor as edge_executor
from gps_metrics.engine.executors.edges.head_columns import ColumnRange
from gps_metrics.engine.executors.general.shortcuts import ShortcutTrials
from gps_metrics.engine.executors.model_key import checksum
from gps_metrics.engine.executors.self_check import SelfCheck
from gps_metrics.engine.numerics import transfers, unembedding
from gps_metrics.engine.request import Request, Runs, Unsupported
from gps_metrics.experiments.circuits import descent
from gps_metrics.loading.placement import skeleton_of


@contextmanager
def counted_model(config: Any, tokenizer: Any) -> Iterator[tuple[Model, Counter]]:
    """A bfloat16 Gemma-3 without weights, which the library takes for one on CUDA."""
    module = skeleton_of(config, torch.bfloat16).eval()
    module.set_attn_implementation("eager")  # as `load_model` loads it
    counter = Counter([*module.parameters(), *module.buffers()])
    stand_ins: list[tuple[Any, str, Any]] = [
        (backend, "require_in_memory", _passes),
        (runner, "require_in_memory", _passes),
        (runner, "checksum", _unchanged_checksum),
        (checked, "Probe", _UnscaledProbe),
        *((SelfCheck, name, _passes) for name in ("logits", "alone", "against_general", "edges")),
        (ShortcutTrials, "passes", lambda *_: True),
        (edge_executor, "find_columns", _gemmas_columns),
        (edge_executor.EdgeExecutor, "_are_equal", lambda *_: False),  # its MLPs follow attention
        (descent, "require_gap", _passes),
        (descent, "_LEAST_GAIN", 0),  # so that a search takes all its steps
        (descent, "_NEGLIGIBLE_FAULT", 0),
        (transfers, "is_cuda", _is_meta),
        (unembedding, "is_cuda", _is_meta),
        (Backend, "run", _counting_runs(counter)),
    ]
    with ExitStack() as undo:
        for owner, name, stand_in in stand_ins:
            undo.enter_context(mock.patch.object(owner, name, stand_in))
        undo.enter_context(counter)
        model = load_model(module, tokenizer)
        surprisal(model, [tokenizer.unk_token * 3])  # the first use builds the executors
        yield model, counter


def _passes(*_: object, **__: object) -> None:
    """A check that finds nothing wrong."""


def _is_meta(device: torch.device) -> bool:
    return device.type == "meta"


def _unchanged_checksum(module: Any) -> int:
    """It does the real one's work, which would pass over weights on the meta device."""
    with mock.patch.object(Tensor, "is_meta", False):
        checksum(module)
    return 0


def _gemmas_columns(module: Any, layout: Layout, _: object) -> list[list[list[ColumnRange]]]:
    """What `find_columns` finds in Gemma-3, whose heads share keys and values in groups."""
    width = module.config.head_dim

    def columns(block: Any) -> list[list[ColumnRange]]:
        ranges: list[list[ColumnRange]] = []
        for projection in (block.attention.q_proj, block.attention.k_proj, block.attention.v_proj):
            n_sharing = block.n_heads * width // projection.out_features
            for head in range(block.n_heads):
                start = head // n_sharing * width
                ranges.append([ColumnRange(len(ranges), projection, start, start + width)])
        return ranges

    return list(map(columns, layout.blocks))


class _UnscaledProbe(Probe):
    """Gemma-3 neither scales nor caps its logits, which made-up ones cannot show."""

    def __init__(self, *args: Any) -> None:
        with suppress(Unsupported):
            super().__init__(*args)
        self.logit_scale, self.logit_cap = 1, None


class _CountedRuns:
    def __init__(self, runs: Runs, counter: Counter) -> None:
        self._runs, self._counter = runs, counter

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runs, name)

    def answer(self, requests: Sequence[Request], *args: Any) -> list[list[Tensor]]:
        self._counter.costs.runs += sum(request.n_runs for request in requests)
        return self._runs.answer(requests, *args)


def _counting_runs(counter: Counter) -> Any:
    """`Backend.run`, which also counts its batches, and the runs that are asked of them."""
    run = Backend.run

    def counting_run(backend: Backend, groups: Any, needs: Any, work: Any) -> Any:
        def counted(runs: Runs, indices: list[int]) -> Any:
            counter.costs.batches += 1
            return work(_CountedRuns(runs, counter), indices)

        return run(backend, groups, needs, counted)

    return counting_run
