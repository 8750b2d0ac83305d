"""A module that has some of another version's weights, and shares all the rest.

It is a module of its own, so neither version is ever written to.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from gps_metrics.engine.memory import free_bytes
from gps_metrics.engine.weights.parts import Selection, Slices, slots_of, stored_in

# Borrowed weights stay on an accelerator only if they take under this share of its free memory.
_SHARE_OF_FREE = 0.25
_TIED = "tie_word_embeddings"


@torch.inference_mode(False)
@torch.no_grad()
def hybrid_of(module: Any, other: nn.Module, selection: Selection) -> Any:
    """A copy of `module` in which the selected weights are those of `other`."""
    hybrid = sharing_weights(module)
    ours, theirs = slots_of(hybrid), slots_of(other)
    may_stay = _fit_their_devices({name: stored_in(*ours[name]) for name in selection})
    made: dict[tuple[int, int], nn.Parameter] = {}  # so that what is tied in both stays one
    for name, slices in selection.items():
        part, attribute = ours[name]
        own, borrowed = stored_in(part, attribute), stored_in(*theirs[name])
        mix = partial(_mixed, partial(getattr, *theirs[name]), slices)
        is_at_hand = not slices and (own.device, own.dtype) == (borrowed.device, borrowed.dtype)
        if attribute not in part._parameters:
            part._buffers[attribute] = mix(own)
        elif may_stay or (is_at_hand and not _is_streamed(*theirs[name])):
            mixed = mix(getattr(part, attribute))
            weight = nn.Parameter(mixed, requires_grad=False)
            part._parameters[attribute] = made.setdefault((id(own), id(borrowed)), weight)
        else:
            _Streamed.of(part).add(attribute, mix)
    _note_untied(hybrid)
    return hybrid


@torch.inference_mode(False)
@torch.no_grad()
def streamed_to(module: Any, device: torch.device) -> Any:
    """A copy that runs on `device`, to which each weight comes only while it is used.

    The unembedding is used most often, and stays there if there is room.
    """
    streamed = sharing_weights(module)
    unembedding = streamed.get_output_embeddings()
    may_stay = unembedding.weight.nbytes < _SHARE_OF_FREE * free_bytes(device)
    for part in streamed.modules():
        for name, buffer in part.named_buffers(recurse=False, remove_duplicate=False):
            part._buffers[name] = buffer.to(device)
        for name, weight in part.named_parameters(recurse=False, remove_duplicate=False):
            if part is unembedding and may_stay:
                part._parameters[name] = nn.Parameter(weight.to(device), False)
                continue
            # It has the weight's shape and takes no room. Nothing may compute with it.
            stand_in = weight.new_full((), torch.nan, device=device).expand(weight.shape)
            part._parameters[name] = nn.Parameter(stand_in, False)
            _Streamed.of(part).add(name, partial(_mixed, weight.detach, None))
    return streamed


def sharing_weights(module: nn.Module) -> Any:
    """A copy whose weights use the same memory, until it is moved or converted."""
    weights = {id(each): nn.Parameter(each.detach(), False) for each in module.parameters()}
    return copy.deepcopy(module, memo=weights | {id(each): each for each in module.buffers()})


def _fit_their_devices(weights: dict[str, Tensor]) -> bool:
    """Whether there is room for as much again, and for the work."""
    on_accelerators = [each for each in weights.values() if not each.is_cpu]
    return all(
        sum(each.nbytes for each in on_accelerators if each.device == device)
        < _SHARE_OF_FREE * free_bytes(device)
        for device in {each.device for each in on_accelerators}
    )


def _mixed(read_borrowed: Callable[[], Tensor], slices: Slices | None, own: Tensor) -> Tensor:
    borrowed = read_borrowed().detach().to(own)
    if slices is None:
        return borrowed
    shape = [-1 if axis == slices.axis else 1 for axis in range(own.ndim)]
    return torch.where(slices.is_taken.view(shape).to(own.device), borrowed, own.detach())


def _is_streamed(part: nn.Module, attribute: str) -> bool:
    return attribute in getattr(part._parameters, "mixes", ())


class _Streamed(dict[str, Any]):
    """A module's weights, of which some come to the device each time that they are asked for.

    In their places it holds others that are alike, which give the module its dtype and device.
    """

    def __init__(self, weights: Any = ()) -> None:
        super().__init__(weights)
        self.mixes: dict[str, list[Callable[[Tensor], Tensor]]] = {}

    @classmethod
    def of(cls, part: nn.Module) -> "_Streamed":
        if not isinstance(part._parameters, cls):
            part._parameters = cls(part._parameters)
            part.register_state_dict_post_hook(_saving_streamed)
        return part._parameters

    def add(self, attribute: str, mix: Callable[[Tensor], Tensor]) -> None:
        self.mixes.setdefault(attribute, []).append(mix)

    def __getitem__(self, attribute: str) -> Any:
        weight = super().__getitem__(attribute)
        for mix in self.mixes.get(attribute, ()):
            weight = mix(weight)
        return weight

    def __setitem__(self, attribute: str, weight: Any) -> None:
        self.mixes.pop(attribute, None)
        super().__setitem__(attribute, weight)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Streamed":
        copied = _Streamed(copy.deepcopy(dict(self.items()), memo))
        copied.mixes = {attribute: list(mixes) for attribute, mixes in self.mixes.items()}
        return copied


def _saving_streamed(part: Any, state: dict[str, Tensor], prefix: str, _: object) -> None:
    for attribute in part._parameters.mixes:
        state[prefix + attribute] = getattr(part, attribute).cpu()


def _note_untied(hybrid: Any) -> None:
    """Or else a saved copy would load with one matrix at both ends."""
    ends = hybrid.get_input_embeddings(), hybrid.get_output_embeddings()
    are_one = stored_in(ends[0], "weight") is stored_in(ends[1], "weight")
    if not are_one or any(_is_streamed(end, "weight") for end in ends):
        for config in (hybrid.config, hybrid.config.get_text_config()):
            if getattr(config, _TIED, False):
                setattr(config, _TIED, False)
