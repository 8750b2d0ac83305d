"""Running an experiment's batches on the first executor that can, within the memory there is."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.executors.checked import GENERAL, PACKED, REFERENCE, Executors
from gps_metrics.engine.executors.edges.wiring import Wiring
from gps_metrics.engine.executors.packed.executor import require_unhooked
from gps_metrics.engine.memory import Memory, is_out_of_memory
from gps_metrics.engine.numerics.settings import eager_attention, measuring
from gps_metrics.engine.request import Needs, Prompt, PromptGroup, Runs, Unsupported

Result = TypeVar("Result")
# Given a batch's runs and its groups' indices, it gives a result for each group in turn.
Work = Callable[[Runs, range], Iterable[Result]]

# An engine is what the user chooses: the executors to try, in order.
ENGINES = {"fast": (PACKED, GENERAL), "general": (GENERAL,), "transformer_lens": (REFERENCE,)}


@dataclass
class _Job(Generic[Result]):
    groups: Sequence[PromptGroup]
    needs: Needs
    work: Work[Result]
    results: list[Result] = field(default_factory=list)
    why_not_faster: str | None = None


class Runner:
    """Runs one set of weights, under any engine. Errors call the model `name`."""

    def __init__(self, module: Any, name: str, device: str, sample: Prompt) -> None:
        self._module, self._name, self._device, self._sample = module, name, device, sample
        self.memory = Memory(module)
        # The executors that have run, each with why a faster one did not, if one was tried.
        self.ran: dict[str, str | None] = {}
        self._executors: Executors | None = None

    @property
    def executors(self) -> Executors:
        """They are found out on first use, with a forward pass."""
        if self._executors is None:
            with self.refusing(), self._enough_memory():
                self._executors = Executors(self._module, self._name, self._sample, self.memory)
        return self._executors

    def run(
        self, engine: str, groups: Sequence[PromptGroup], needs: Needs, work: Work[Result]
    ) -> list[Result]:
        """What `work` gives for each group. It is called again for groups that it gave none for."""
        if self._executors and self._executors.is_outdated():
            self._executors = None
        job = _Job(groups, needs, work)
        *faster, last = ENGINES[engine]
        with self._enough_memory():
            for name in faster:
                try:
                    return self._run_shrinking(name, job)
                except Unsupported as cause:
                    job.why_not_faster = str(cause)
            with self.refusing(last):
                return self._run_shrinking(last, job)

    @contextmanager
    def wired(self, gradients: bool) -> Iterator[Wiring]:
        """Edges are always run by passes of the model itself, as the general executor's are."""
        if self._executors and self._executors.is_outdated():
            self._executors = None
        with self._enough_memory():
            try:
                require_unhooked(self._module)
                wiring = self.executors.wiring
            except Unsupported as cause:
                raise CircuitError(
                    f"{self._name}: its edges cannot be ablated exactly, since {cause}. Use a "
                    "circuit of nodes, chosen with sweep."
                ) from cause
            with measuring(self._module, gradients), eager_attention(self._module):
                yield wiring
        self.ran.setdefault(GENERAL, None)

    @contextmanager
    def refusing(self, executor: str = GENERAL) -> Iterator[None]:
        """Turn `Unsupported` into an error for the user."""
        try:
            yield
        except Unsupported as cause:
            if executor == REFERENCE:
                fact = "TransformerLens cannot do this"
                remedy = (
                    "Use --circuit-engine=fast, and leave out the claims that need the reference"
                )
            else:
                fact, remedy = "this cannot be measured", "Choose other sites, or another model"
            raise CircuitError(f"{self._name}: {fact}, since {cause}. {remedy}.") from cause

    def _run_shrinking(self, name: str, job: _Job[Result]) -> list[Result]:
        """Short of memory, do less at once."""
        while True:
            try:
                return self._finish(name, job)
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.memory.shrink()):
                    raise
            # Only outside the handler are the failed attempt's tensors let go.
            gc.collect()
            torch.cuda.empty_cache()  # cuBLAS cannot use what torch keeps

    def _finish(self, name: str, job: _Job[Result]) -> list[Result]:
        """Run the groups that have no result yet."""
        module, needs, start = self._module, job.needs, len(job.results)
        executor = self.executors.checked(name, needs.sites)
        # One kernel serves the patched and the unpatched runs, since two would round differently.
        kernel = eager_attention(module) if executor.needs_eager_attention(needs) else nullcontext()
        with measuring(module, needs.gradients), kernel:
            for batch, runs in executor.batches(job.groups[start:], needs):
                for result in job.work(runs, range(start + batch.start, start + batch.stop)):
                    job.results.append(result)
                    self.ran[name] = self.ran.get(name) or job.why_not_faster
        return job.results

    @contextmanager
    def _enough_memory(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise CircuitError(
                f"{self._name}: {self._device} has too little memory left for even one prompt at a "
                "time. Stop what else uses the GPU, give the model larger or more GPUs, or shorten "
                "the prompts."
            ) from error
