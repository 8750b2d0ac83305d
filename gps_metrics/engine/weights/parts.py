"""Which weights are whose: the embedding's, a layer's, its attention's, a head's, the output's.

A norm belongs to the part that it runs with, so its name is not needed.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gps_metrics.data.results.circuit_parts import OUTPUT
from gps_metrics.data.sites import AttnOut, Embed, Head, MlpOut, ResidPost, Site
from gps_metrics.engine.anatomy.architecture import Block, early_norm_of_mlp, is_norm
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.request import Prompt, Unsupported
from gps_metrics.engine.weights.heads import HeadUse, uses_by_layer


class Slices(NamedTuple):
    """Some of a weight's rows, or columns: those along the `axis` where `is_taken`."""

    axis: int
    is_taken: Tensor


# By name, the weights that some parts have: whole, or else those slices.
Selection = dict[str, Slices | None]


def slots_of(module: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """For each weight and each buffer that is saved, its module and attribute. Tied ones twice."""
    slots = {}
    for path, part in module.named_modules(remove_duplicate=False):
        saved = part._buffers.keys() - part._non_persistent_buffers_set
        for attribute, tensor in (*part._parameters.items(), *part._buffers.items()):
            if tensor is not None and (attribute in part._parameters or attribute in saved):
                slots[f"{path}.{attribute}".removeprefix(".")] = part, attribute
    return slots


def stored_in(part: nn.Module, attribute: str) -> Any:
    """The tensor in that slot. For a streamed weight it is only alike, and nothing is fetched."""
    return part._parameters.get(attribute, part._buffers.get(attribute))


class WeightParts:
    """For one model. Within `trying()`, it may make passes on the `sample`."""

    def __init__(
        self,
        module: Any,
        blocks: Iterable[Block],
        sample: Prompt,
        trying: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._module, self._sample, self._trying = module, sample, trying
        self._blocks, slots = list(blocks), slots_of(module)
        self._name_of = {slot: name for name, slot in slots.items()}
        with trying():
            self._starts, self._ends = _order_of_calls(module, sample)
        self._names_by_part: dict[Site | str, list[str]] = defaultdict(list)
        for name in slots:
            for part in self._parts_with(name):
                self._names_by_part[part].append(name)

    def selection(self, parts: Iterable[Site | str]) -> Selection:
        """Keys and values that heads share are in it only if all of those heads are."""
        heads_by_layer: dict[int, list[int]] = defaultdict(list)
        whole: Selection = {}
        for part in parts:
            if isinstance(part, Head):
                heads_by_layer[part.layer].append(part.head)
            else:
                whole |= dict.fromkeys(self._names_by_part[part])
        sliced: Selection = {}
        for layer, heads in heads_by_layer.items():
            for projection, attribute, axis, is_used in self._uses(layer):
                n_users, n_taken = is_used.sum(dim=0), is_used[sorted(set(heads))].sum(dim=0)
                if (is_taken := (n_users > 0) & (n_taken == n_users)).any():
                    sliced[self._name_of[projection, attribute]] = Slices(axis, is_taken)
        return sliced | whole

    def heads_sharing(self, layer: int) -> list[list[Head]]:
        """A layer's heads, in lists that share weights. It is empty if heads have none apart."""
        if layer not in self._uses_by_layer:
            return []
        is_used = torch.cat([use.is_used for use in self._uses(layer)], dim=1).float()
        with_whom = {tuple(row.nonzero()[:, 0].tolist()) for row in is_used @ is_used.T}
        are_apart = sum(map(len, with_whom)) == len(is_used)
        lists = sorted(with_whom) if are_apart else [tuple(range(len(is_used)))]
        return [[Head(layer, head) for head in heads] for heads in lists]

    def _uses(self, layer: int) -> list[HeadUse]:
        if layer not in self._uses_by_layer:
            raise Unsupported(f"layer {layer}'s heads are no slices of plain projections")
        return self._uses_by_layer[layer]

    @cached_property
    def _uses_by_layer(self) -> dict[int, list[HeadUse]]:
        with self._trying():
            return uses_by_layer(self._module, self._blocks, self._sample)

    def _parts_with(self, name: str) -> list[Site | str]:
        """The part that has this weight, after any layer that the part is in."""
        outward = list(self._modules_around(name))
        start = next(self._starts[each] for each in outward if each in self._starts)
        for layer, block in enumerate(self._blocks):
            if block.layer in outward:
                return [ResidPost(layer), *self._half_of(layer, outward, start)]
        last_end = max(self._ends.get(block.layer, 0) for block in self._blocks)
        return [OUTPUT if start > last_end else Embed()]

    def _half_of(self, layer: int, outward: list[nn.Module], start: int) -> list[Site]:
        """Attention or the MLP, for a module that starts then. A second mixer is in neither."""
        block = self._blocks[layer]
        if early_norm_of_mlp(block) in outward:
            return [MlpOut(layer)]
        attention_end = self._ends.get(block.attention_end)
        if attention_end is not None and start < attention_end:
            is_its_norm = is_norm(outward[0]) and block.attention in set(outward[1].modules())
            return [AttnOut(layer)] if is_its_norm or block.attention in outward else []
        if block.mlp_end not in self._ends:
            return []
        after = attention_end or self._before_norm_of_mlp(block)
        return [MlpOut(layer)] if after < start < self._ends[block.mlp_end] else []

    def _before_norm_of_mlp(self, block: Block) -> int:
        """In a layer without heads: the moment before the last norm that precedes its MLP."""
        mlp_start = self._starts[block.mlp or block.mlp_end]
        norms = filter(is_norm, block.layer.children())
        starts = [self._starts.get(norm, mlp_start) for norm in norms]
        return max((each for each in starts if each < mlp_start), default=mlp_start) - 1

    def _modules_around(self, name: str) -> Iterator[nn.Module]:
        """From the one that has that weight, out to the whole model."""
        while name:
            name = name.rpartition(".")[0]
            yield self._module.get_submodule(name)


def _order_of_calls(module: Any, sample: Prompt) -> tuple[dict[Any, int], dict[Any, int]]:
    """When each module that a pass calls first starts, and when it first ends."""
    clock, starts, ends = count(), dict[Any, int](), dict[Any, int]()

    def note(times: dict[Any, int]) -> Callable[..., None]:
        return lambda part, *_: times.update({part: times.get(part, next(clock))})

    with Temporary() as temporary:
        for part in module.modules():
            temporary.pre_hook(part, note(starts))
            temporary.hook(part, note(ends))
        tokens = torch.tensor([sample], device=module.get_input_embeddings().weight.device)
        module(input_ids=tokens, use_cache=False)
    return starts, ends
