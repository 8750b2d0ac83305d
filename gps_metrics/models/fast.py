"""The fast engine: exact, and recomputes only what an edit can reach (later layers, later tokens)."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import Head, Site
from gps_metrics.models.branches import Branch, Bundle
from gps_metrics.models.engine import Prompt, Runs, Variant
from gps_metrics.models.memory import Memory
from gps_metrics.models.packing import Context, Pack, Stack
from gps_metrics.models.trace import Trace

# Tokens in a pack, and new tokens in a trace: what bounds memory. A CPU gains nothing from more than it
# takes to keep the matrix products busy, and in a very narrow model attention outweighs them sooner.
CPU_TOKENS = 512
GPU_TOKENS = 2048


class FastEngine:
    def __init__(self, module: Any) -> None:
        self._stack = Stack(module)
        width = module.get_input_embeddings().weight.shape[1]
        self._full_budget = min(CPU_TOKENS, 3 * width) if self._stack.device.type == "cpu" else GPU_TOKENS
        self.budget = self._full_budget
        # Once glibc has freed a block this large, it reuses smaller ones instead of mapping fresh pages for each.
        torch.empty(31 << 20, dtype=torch.uint8)

    def run(self, groups: Sequence[Sequence[Prompt]], memory: Memory | None = None) -> Iterator[tuple[range, Runs]]:
        memory = memory or Memory()
        for batch in _batches(groups, self.budget):
            prompts = [prompt for index in batch for prompt in groups[index]]
            runs = _FastRuns(Trace(self._stack, prompts, memory), self.budget)
            yield batch, runs
            del runs.trace  # the caller still holds `runs` while the next trace is computed

    def shrink(self) -> bool:
        # Where no size helps, the size was not the trouble, and later work should not crawl for it.
        halved = self.budget // 2
        self.budget = halved or self._full_budget
        return halved > 0


def _batches(groups: Sequence[Sequence[Prompt]], budget: int) -> Iterator[range]:
    start, seen = 0, set[Prompt]()
    for index, group in enumerate(groups):
        prefixes = {prompt[: i + 1] for prompt in group for i in range(len(prompt))}
        if seen and len(seen | prefixes) - len(prefixes) > budget:
            yield range(start, index)
            start, seen = index, set()
        seen |= prefixes
    if groups:
        yield range(start, len(groups))


class _FastRuns:
    shares_prefixes = True

    def __init__(self, trace: Trace, budget: int) -> None:
        self.trace, self._budget = trace, budget

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        return self.trace.read(prompt, site, indices)

    def attention(self, prompt: Prompt, head: Head) -> Tensor:
        trace, length = self.trace, len(prompt)
        block = trace.stack.blocks[head.layer]
        pack = Pack(trace.calls, torch.arange(length), torch.ones(length, length, dtype=torch.bool))
        args, kwargs = pack.call(head.layer, length, Context())
        patterns: list[Tensor] = []
        with block.attention.register_forward_hook(lambda _, __, output: patterns.append(output[1])):
            block.layer(trace.entering(head.layer)[trace.rows[prompt]][None], *args, **kwargs)
        return patterns[0][0, head.head]

    def finish(self, variants: Sequence[Variant], done: Callable[[int], object]) -> Tensor:
        trace, variants = self.trace, list(variants)
        for numbers, bundle in self._bundles(variants, [n for n, v in enumerate(variants) if v.edits and v.receivers]):
            for number, edits in zip(numbers, bundle.follow_paths(), strict=True):
                variants[number] = Variant(variants[number].prompt, edits)

        states = trace.entering(len(trace.stack.blocks))[[int(trace.rows[v.prompt][-1]) for v in variants]]
        edited = [number for number, variant in enumerate(variants) if variant.edits]
        done(len(variants) - len(edited))
        for numbers, bundle in self._bundles(variants, edited):
            states[numbers] = bundle.finish()
            done(len(numbers))
        return trace.stack.norm(states)

    def _bundles(self, variants: list[Variant], numbers: list[int]) -> Iterator[tuple[list[int], Bundle]]:
        """The variants with those numbers, in bundles that keep to the budget."""
        alone = {number: Branch(variants[number], self.trace) for number in numbers}
        groups: list[dict[int, Branch]] = []
        room = 0
        # Sorted by first layer, the branches of a bundle start at about the same depth and keep it full.
        for number in sorted(numbers, key=lambda number: alone[number].layer):
            branch = alone[number].beside(groups[-1].values() if groups else ())
            if len(branch.rows) > room:
                groups.append({})
                branch, room = alone[number], self._budget
            groups[-1][number] = branch
            room -= len(branch.rows)
        for group in groups:
            yield list(group), Bundle(self.trace, list(group.values()))
