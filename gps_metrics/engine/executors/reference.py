"""The reference: one full forward pass for each request, through TransformerLens hooks.

It takes only hook names from the layout. TransformerLens finds the modules, and the heads in them.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import Head, Site
from gps_metrics.engine.anatomy.architecture import stable_length
from gps_metrics.engine.anatomy.flows import ALL_BLOCKED
from gps_metrics.engine.anatomy.layout import Layout, Place, Stage
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.numerics.settings import eager_attention, quiet_transformers
from gps_metrics.engine.request import (
    FINAL_STATE,
    Edit,
    Needs,
    Progress,
    Prompt,
    PromptGroup,
    Request,
    Runs,
    Unsupported,
    no_progress,
    run_by_run,
    sources_of,
)

# What one pass had at some places.
_ByPlace = dict[Place, Tensor]
# The name of a TransformerLens hook, and a function for it.
_Hook = tuple[str, Callable[..., Any]]


class ReferenceExecutor:
    def __init__(self, module: Any, layout: Layout, memory: Memory) -> None:
        with quiet_transformers():  # or else this import would silence it for good
            from transformer_lens.model_bridge.sources import build_bridge_from_module

        # The bridge rewires what it is given, so it gets a copy that shares the weights.
        shared = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
        with eager_attention(module):
            copied = copy.deepcopy(module, shared)
        architecture = type(module).__name__
        try:
            self.bridge = build_bridge_from_module(copied, architecture, hf_config=copied.config)
        except (ValueError, NotImplementedError) as error:
            raise Unsupported(f"it has no adapter that fits {architecture}") from error
        self.layout, self.memory = layout, memory
        self.device = module.get_input_embeddings().weight.device
        self.stable_length = stable_length(module)

    def needs_eager_attention(self, needs: Needs) -> bool:
        return True  # the copy always has it

    def batches(
        self, groups: Sequence[PromptGroup], needs: Needs
    ) -> Iterator[tuple[list[int], Runs]]:
        if needs.gradients:
            raise Unsupported("it gives no gradients")
        places = {self.layout.address(site).place for site in [*needs.sites, FINAL_STATE]}
        kept = {place for place in places if place.stage not in (Stage.MASKS, Stage.WEIGHTS)}
        for index, group in enumerate(groups):
            yield [index], _ReferenceRuns(self, max(map(len, group)), kept)


@dataclass(eq=False)
class _KeptPass:
    prompt: Prompt
    n_tokens: int  # with the padding
    activations: _ByPlace


class _ReferenceRuns:
    """One item's runs. Its prompts are padded to one length: only equal shapes give equal bits."""

    shares_prefixes = False
    tokens_at_once = 1

    def __init__(self, executor: ReferenceExecutor, longest: int, places: set[Place]) -> None:
        self._executor, self._layout, self._memory = executor, executor.layout, executor.memory
        self._longest, self._kept = longest, places
        self._unpatched = {
            kept.prompt: kept.activations
            for kept in self._memory.passes(_KeptPass)
            if kept.n_tokens == self._length_of(kept.prompt) and places <= kept.activations.keys()
        }

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        return self._picked(self._activations(prompt), prompt, site, indices)

    def answer(
        self, requests: Sequence[Request], progress: Progress = no_progress
    ) -> list[list[Tensor]]:
        return run_by_run(requests, partial(self._answer_each, progress=progress))

    def _answer_each(self, requests: Sequence[Request], progress: Progress) -> list[list[Tensor]]:
        answers = []
        for request in requests:
            prompt, readouts = request.prompt, request.readouts
            places = {self._place_of(readout.site) for readout in readouts}
            if not request.edits and places <= self._kept:
                seen = self._activations(prompt)
            else:
                seen = self._forward(prompt, places, self._plain_edits(request), request.held)
            answers.append([self._picked(seen, prompt, at.site, at.indices) for at in readouts])
            progress(1)
        return answers

    def _length_of(self, prompt: Prompt) -> int:
        """With its padding, which must not change how its positions are encoded."""
        would_change = len(prompt) <= self._executor.stable_length < self._longest
        return len(prompt) if would_change else self._longest

    def _place_of(self, site: Site) -> Place:
        return self._layout.address(site).place

    def _activations(self, prompt: Prompt) -> _ByPlace:
        if prompt not in self._unpatched:
            self._memory.make_room(self._length_of(prompt))
            self._unpatched[prompt] = self._forward(prompt, self._kept)
            self._memory.keep(_KeptPass(prompt, self._length_of(prompt), self._unpatched[prompt]))
        return self._unpatched[prompt]

    def _plain_edits(self, request: Request) -> list[Edit]:
        """The request's edits, with those of a head's inputs turned into one of its output.

        An edit of shared keys would reach other heads too, so each such head gets its own pass.
        """
        edits: list[Edit] = []
        inputs_of: dict[Head, list[Edit]] = {}
        for edit in sorted(request.edits, key=lambda edit: edit.site.layer):
            if self._layout.address(edit.site).place.stage == Stage.HEAD_INPUTS:
                inputs_of.setdefault(Head(edit.site.layer, edit.site.part), []).append(edit)
            else:
                edits.append(edit)
        prompt, everywhere = request.prompt, range(len(request.prompt))
        for head, inputs in inputs_of.items() if Head not in request.held else ():
            seen = self._forward(prompt, {self._place_of(head)}, [*edits, *inputs], request.held)
            # First, so that an edit of the head itself still has the last word.
            edits.insert(0, Edit(head, everywhere, self._picked(seen, prompt, head, everywhere)))
        return edits

    def _forward(
        self,
        prompt: Prompt,
        kept: set[Place],
        edits: Sequence[Edit] = (),
        held: Iterable[type[Site]] = (),
    ) -> _ByPlace:
        seen: _ByPlace = {}
        padding = self._length_of(prompt) - len(prompt)
        padded = prompt + prompt[-1:] * padding
        token_edits = TokenEdits(self._layout, padded)
        held_places = [place for kind in held for place in self._layout.places_of(kind)]
        unpatched = self._activations(prompt) if held_places else {}

        def visit(place: Place, activation: Tensor, hook: Any = None) -> Tensor:
            if place in token_edits.places:
                activation = token_edits.apply(place, activation.flatten(2)).view(activation.shape)
            if place in held_places:
                activation = unpatched[place].clone()
            for edit in (edit for edit in edits if self._place_of(edit.site) is place):
                activation = self._write(edit, activation)
            seen[place] = activation.clone()
            return activation

        # Edited places are stored too, to see that each edit has landed.
        edited = [*token_edits.places, *held_places, *(self._place_of(x.site) for x in edits)]
        places, hooks = sorted({*kept, *edited}, key=lambda place: place.stage), list[_Hook]()
        for place in places:
            if place.source is None:
                hooks.append((place.lens_hook, partial(visit, place)))
                continue
            keys = [n for n, token in enumerate(prompt) if place.source in sources_of(token)]
            of_source = _blocking if place.stage == Stage.MASKS else _carrying
            hooks += of_source(place, keys, partial(visit, place))

        tokens = torch.tensor([padded], device=self._executor.device)
        mask = torch.tensor([[1] * len(prompt) + [0] * padding], device=self._executor.device)
        self._executor.bridge.run_with_hooks(tokens, fwd_hooks=hooks, attention_mask=mask)
        if missing := [place.lens_hook for place in places if place not in seen]:
            raise Unsupported(f"it has no {min(missing)} for this model")
        return {place: seen[place] for place in kept}

    def _index(self, site: Site, indices: Sequence[int], activation: Tensor) -> tuple[Any, ...]:
        """Indexes the site in an activation that is prompt by token by head, or by feature."""
        address, size = self._layout.address(site), activation.shape[2]
        start = address.part * size // address.n_parts
        # Where heads share keys and values, there are fewer of those than parts.
        return 0, list(indices), slice(start, start + max(1, size // address.n_parts))

    def _write(self, edit: Edit, activation: Tensor) -> Tensor:
        edited, index = activation.clone(), self._index(edit.site, edit.indices, activation)
        part = activation[index]
        new = self._layout.address(edit.site).edited(part.flatten(1), edit.values, edit.adds)
        edited[index] = new.to(edited).reshape(part.shape)
        return edited

    def _picked(self, seen: _ByPlace, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        address = self._layout.address(site)
        activation = seen[address.place]
        if address.place.stage == Stage.WEIGHTS:
            activation = activation[..., : len(prompt)].transpose(1, 2)
        return address.values_in(activation[self._index(site, indices, activation)].flatten(1))


def _carrying(place: Place, keys: list[int], visit: Callable[[Tensor], Tensor]) -> list[_Hook]:
    """Hooks that `visit` the heads' flows from those keys, as [prompt, token, head, feature]."""
    seen: dict[str, Tensor] = {}

    def note(name: str, activation: Tensor, hook: Any) -> None:
        seen[name] = activation

    def change(heads: Tensor, hook: Any) -> Tensor:
        values = seen["v"].repeat_interleave(heads.shape[2] // seen["v"].shape[2], dim=2)
        flows = torch.einsum("bhqk,bkhf->bqhf", seen["pattern"][..., keys], values[:, keys])
        return heads + (visit(flows) - flows)

    inputs = [(f"blocks.{place.layer}.attn.hook_{x}", partial(note, x)) for x in ("v", "pattern")]
    return [*inputs, (place.lens_hook, change)]


def _blocking(place: Place, keys: list[int], visit: Callable[[Tensor], Tensor]) -> list[_Hook]:
    """A hook that masks those keys where `visit` sets a switch, of [prompt, token, head]."""

    def mask(scores: Tensor, hook: Any) -> Tensor:  # [prompt, head, query, key]
        switches = visit(torch.zeros_like(scores[..., 0].transpose(1, 2)))
        is_blocked, masked = switches.transpose(1, 2) != 0, scores.clone()
        masked[..., keys] = scores[..., keys].masked_fill(is_blocked[..., None], -torch.inf)
        if (masked.amax(dim=3)[is_blocked] < torch.finfo(scores.dtype).min / 2).any():
            raise Unsupported(ALL_BLOCKED)
        return masked

    return [(place.lens_hook, mask)]
