"""Running an experiment's batches on the first executor that can, within the memory there is."""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Site
from gps_metrics.engine.anatomy.stored_weights import require_in_memory
from gps_metrics.engine.anatomy.temporary import ONE_THREAD, Temporary, in_one_thread
from gps_metrics.engine.anatomy.user_hooks import has_hooks
from gps_metrics.engine.executors.checked import (
    EDGES,
    GENERAL,
    PACKED,
    REFERENCE,
    Check,
    Executors,
)
from gps_metrics.engine.executors.general.executor import needs_plain_passes, reads_long_texts
from gps_metrics.engine.executors.model_key import ModelKey, build_of, checksum
from gps_metrics.engine.memory import Memory, is_out_of_memory
from gps_metrics.engine.numerics.settings import eager_attention, measuring
from gps_metrics.engine.request import (
    Needs,
    Prompt,
    PromptGroup,
    Runs,
    Unsupported,
    edits_of,
)
from gps_metrics.engine.saes.reconstruction import ReconstructionCheck

Result = TypeVar("Result")
# Given a batch's runs and its groups' indices, it gives a result for each group in turn.
Work = Callable[[Runs, list[int]], Iterable[Result]]

# An engine is what the user chooses: the executors to try, in order. Edges have only their own.
ENGINES = {"fast": (PACKED, GENERAL), "general": (GENERAL,), "transformer_lens": (REFERENCE,)}
_GRADIENTS, WEIGHTS, DIRECT = "gradients", "weights", "direct effects"
# What a refusal says before its cause, and after.
_REFUSALS = {
    GENERAL: ("this cannot be measured", "Choose other sites, or another model"),
    EDGES: ("its edges cannot be ablated exactly", "Use a circuit of nodes"),
    _GRADIENTS: (
        "its gradients cannot be trusted",
        "Use sweep, patch or ablate, which take none, or the checkpoint before it was quantised",
    ),
    DIRECT: (
        "its logits are not a sum of direct effects",
        "Use path_patch(direct=True), which needs no such sum, or remove any edit or hook there",
    ),
    WEIGHTS: ("those weights cannot be told from the rest", "Take the whole attention, or layer"),
    REFERENCE: (
        "TransformerLens cannot do this",
        "Use --circuit-engine=fast, and leave out the claims that need the reference",
    ),
}


@dataclass
class _Job(Generic[Result]):
    groups: Sequence[PromptGroup]
    needs: Needs
    work: Work[Result]
    results: list[Result] = field(default_factory=list)
    why_not_faster: str | None = None


def _executors_for(engine: str, groups: Sequence[PromptGroup], needs: Needs) -> Sequence[str]:
    if needs.edges:
        return (EDGES,)
    return (GENERAL,) if engine == "fast" and reads_long_texts(groups, needs) else ENGINES[engine]


class Runner:
    """Runs one set of weights, under any engine. Errors call the model `name`."""

    def __init__(self, module: Any, name: str, device: str, sample: Prompt) -> None:
        self._module, self._name, self._device, self._sample = module, name, device, sample
        self.memory = Memory(module)
        # The executors that have run, each with why a faster one did not, if one was tried.
        self.ran: dict[str, str | None] = {}
        self._executors: Executors | None = None
        self._reconstruction = ReconstructionCheck(name, sample)
        self._key = ModelKey(build=[])
        # The key that an experiment of many steps began with. While that is still the latest, the
        # model is not looked at again.
        self._pinned_key: ModelKey | None = None
        # That of the run under way, within which the user's metric may start another.
        self._running_key: ModelKey | None = None

    def for_module(self, module: Any, name: str) -> "Runner":
        """One for other weights on the same devices."""
        return Runner(module, name, self._device, self._sample)

    @property
    @in_one_thread
    def executors(self) -> Executors:
        """They are found out on first use, with a forward pass."""
        if self._executors is None:
            require_in_memory(self._module, self._name)
            with Temporary(), self.refusing():
                self._executors = Executors(self._module, self._name, self._sample, self.memory)
            # After that pass, in which a quantiser may unpack its weights.
            self._key.build = build_of(self._module)
        return self._executors

    @property
    @in_one_thread
    def checks_passed(self) -> set[Check]:
        """So far, by the model as it is built now."""
        self.drop_outdated_executors()
        return self._executors.passed if self._executors else set()

    @in_one_thread
    def run(
        self, engine: str, groups: Sequence[PromptGroup], needs: Needs, work: Work[Result]
    ) -> list[Result]:
        """What `work` gives for each group. It is called again for groups that it gave none for."""
        prompts = chain.from_iterable(groups)
        self._reconstruction.advise(needs.sites, prompts, partial(self._activations, engine))
        tokens = (token for group in groups for prompt in group for token in prompt)
        self._update_key(has_edits=any(map(edits_of, tokens)))
        job = _Job(groups, needs, work)
        *faster, last = _executors_for(engine, groups, needs)
        # This block undoes whatever an interrupt keeps the inner ones from undoing.
        with Temporary() as temporary, self.refusing(last):
            # The work calls the user's metric, which may change the model and then measure it.
            temporary.set(self, "_pinned_key", None)
            if self._running_key:
                temporary.on_exit(self._return_to, self._running_key)
            temporary.set(self, "_running_key", self._key)
            for name in faster:
                try:
                    return self._shrinking(partial(self._finish, name, job))
                except Unsupported as cause:
                    job.why_not_faster = str(cause)
            return self._shrinking(partial(self._finish, last, job))

    @in_one_thread
    def run_module(
        self, prompts: Sequence[Prompt], needs: Needs, work: Callable[[Executors], Result]
    ) -> Result:
        """For `work` that calls the module itself. Short of memory, it is called again."""
        self._reconstruction.advise(needs.sites, prompts, partial(self._activations, GENERAL))
        self._update_key(has_edits=True)
        with Temporary(), self.refusing():
            self.executors.checked(GENERAL, needs.sites)  # whose code makes the edits
            with measuring(self._module):
                return self._shrinking(partial(work, self.executors))

    def read_sample(self, engine: str, sites: Sequence[Site]) -> dict[Site, Tensor]:
        """The sites' activations in one fresh pass of a short prompt, without any edits."""
        (by_site,) = self._activations(engine, [self._sample], sites)
        return by_site

    @contextmanager
    def keeping_passes(self, n_tokens: int) -> Iterator[None]:
        """Within this block, the latest unpatched passes are kept, with so many tokens in all."""
        with ONE_THREAD:
            before = self.memory.tokens_to_keep
            self.memory.tokens_to_keep = max(before, n_tokens)
        try:
            yield
        finally:
            with ONE_THREAD:
                if before:
                    self.memory.tokens_to_keep = min(before, self.memory.tokens_to_keep)
                else:
                    self.memory.forget()

    @contextmanager
    def one_experiment(self) -> Iterator[None]:
        """For the steps of one experiment, between which nothing changes the model.

        Its unpatched passes are kept, within the memory budget, and its weights are read only once.
        """
        keeping_passes = self.keeping_passes(self.memory.tokens_in_budget)
        with ONE_THREAD, keeping_passes, Temporary() as temporary:
            self._update_key(has_edits=False)
            if self._key.weights is not None:
                temporary.set(self, "_pinned_key", self._key)
            yield

    @in_one_thread
    def drop_outdated_executors(self) -> None:
        """Have them built and checked anew if the user has changed how the model is built."""
        if self._key is self._pinned_key or not self._executors:
            return
        if (build := build_of(self._module)) != self._key.build:
            self._executors, self._key = None, ModelKey(build)

    @contextmanager
    def refusing(self, executor: str = GENERAL) -> Iterator[None]:
        """Turn `Unsupported`, and a lack of memory, into an error for the user."""
        try:
            yield
        except Unsupported as cause:
            fact, remedy = _REFUSALS[executor]
            raise CircuitError(f"{self._name}: {fact}, since {cause}. {remedy}.") from cause
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise CircuitError(
                f"{self._name}: {self._device} has too little memory left for even one prompt at a "
                "time. Stop what else uses the GPU, give the model larger or more GPUs, or shorten "
                "the prompts."
            ) from error

    def _update_key(self, has_edits: bool) -> None:
        """Before each run: drop the checks and the kept passes that are of the model as it was.

        A function in `with_edits` may depend on anything, as may a hook. So a pass with either
        serves the experiment that made it, and no later one.
        """
        module = self._module
        if has_hooks(module):
            raise CircuitError(
                f"{self._name}: it has a hook on the model as a whole, and experiments run its"
                " layers. Hook a layer or lm_head instead, or remove that hook."
            )
        if self._key is self._pinned_key:
            if has_edits:
                self._key.weights = None
            return
        self.drop_outdated_executors()
        may_reuse = self.memory.tokens_to_keep and not has_edits and not needs_plain_passes(module)
        weights = checksum(module) if may_reuse else None
        if weights is None or weights != self._key.weights:
            self.memory.drop_passes()
        self._key = ModelKey(self._key.build, weights)

    def _return_to(self, outer: ModelKey) -> None:
        """After a run within another, which must not go on with passes of other weights."""
        if outer.weights is None or outer.weights != self._key.weights:
            self.memory.drop_passes()
            self._key.weights = None

    def _activations(
        self, engine: str, prompts: Sequence[Prompt], sites: Sequence[Site]
    ) -> list[dict[Site, Tensor]]:
        def work(runs: Runs, numbers: list[int]) -> Iterator[dict[Site, Tensor]]:
            for prompt in map(prompts.__getitem__, numbers):
                yield {site: runs.read(prompt, site, range(len(prompt))) for site in sites}

        return self.run(engine, [[prompt] for prompt in prompts], Needs(sites), work)

    def _shrinking(self, attempt: Callable[[], Result]) -> Result:
        """What `attempt` gives. Short of memory, it is repeated with a smaller budget."""
        while True:
            try:
                return attempt()
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.memory.shrink()):
                    raise
            # Only outside the handler are the failed attempt's tensors let go.
            gc.collect()
            torch.cuda.empty_cache()  # cuBLAS cannot use what torch keeps

    def _finish(self, name: str, job: _Job[Result]) -> list[Result]:
        """Check that executor, and run on it the groups that have no result yet."""
        module, needs, n_done = self._module, job.needs, len(job.results)
        executor = self.executors.checked(name, needs.sites)
        if needs.gradients:
            with self.refusing(_GRADIENTS):
                self.executors.require_gradients()
        # One kernel serves the patched and the unpatched runs, since two would round differently.
        is_eager = executor.needs_eager_attention(needs)
        if is_eager:
            self.executors.require_eager_attention()
        kernel = eager_attention(module) if is_eager else nullcontext()
        with measuring(module, needs.gradients), kernel:
            for batch, runs in executor.batches(job.groups[n_done:], needs):
                for result in job.work(runs, [n_done + index for index in batch]):
                    job.results.append(result)
                    self.ran[name] = self.ran.get(name) or job.why_not_faster
        return job.results
