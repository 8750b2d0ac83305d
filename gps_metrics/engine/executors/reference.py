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
)

# By the name of a TransformerLens hook, what it saw in one pass.
_ByHookName = dict[str, Tensor]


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
        hooks = {place.lens_hook for place in places if place.stage != Stage.PATTERNS}
        for index, group in enumerate(groups):
            yield [index], _ReferenceRuns(self, max(map(len, group)), hooks)


@dataclass(eq=False)
class _KeptPass:
    prompt: Prompt
    n_tokens: int  # with the padding
    activations: _ByHookName


class _ReferenceRuns:
    """One item's runs. Its prompts are padded to one length: only equal shapes give equal bits."""

    shares_prefixes = False
    tokens_at_once = 1

    def __init__(self, executor: ReferenceExecutor, longest: int, hooks: set[str]) -> None:
        self._executor, self._layout, self._memory = executor, executor.layout, executor.memory
        self._longest, self._kept_hooks = longest, hooks
        self._unpatched = {
            kept.prompt: kept.activations
            for kept in self._memory.passes(_KeptPass)
            if kept.n_tokens == self._length_of(kept.prompt) and hooks <= kept.activations.keys()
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
            hooks = {self._hook_of(readout.site) for readout in readouts}
            if not request.edits and hooks <= self._kept_hooks:
                seen = self._activations(prompt)
            else:
                seen = self._forward(prompt, hooks, self._plain_edits(request), request.held)
            answers.append([self._picked(seen, prompt, at.site, at.indices) for at in readouts])
            progress(1)
        return answers

    def _length_of(self, prompt: Prompt) -> int:
        """With its padding, which must not change how its positions are encoded."""
        would_change = len(prompt) <= self._executor.stable_length < self._longest
        return len(prompt) if would_change else self._longest

    def _hook_of(self, site: Site) -> str:
        return self._layout.address(site).place.lens_hook

    def _activations(self, prompt: Prompt) -> _ByHookName:
        if prompt not in self._unpatched:
            self._memory.make_room(self._length_of(prompt))
            self._unpatched[prompt] = self._forward(prompt, self._kept_hooks)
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
            seen = self._forward(prompt, {self._hook_of(head)}, [*edits, *inputs], request.held)
            # First, so that an edit of the head itself still has the last word.
            edits.insert(0, Edit(head, everywhere, self._picked(seen, prompt, head, everywhere)))
        return edits

    def _forward(
        self,
        prompt: Prompt,
        kept_hooks: set[str],
        edits: Sequence[Edit] = (),
        held: Iterable[type[Site]] = (),
    ) -> _ByHookName:
        seen: _ByHookName = {}
        padding = self._length_of(prompt) - len(prompt)
        padded = prompt + prompt[-1:] * padding
        token_edits = TokenEdits(self._layout, padded)
        held_hooks = [place.lens_hook for kind in held for place in self._layout.places_of(kind)]
        unpatched = self._activations(prompt) if held_hooks else {}

        def hold(activation: Tensor, hook: Any, name: str) -> Tensor:
            return unpatched[name].clone()

        def store(activation: Tensor, hook: Any, name: str) -> None:
            seen[name] = activation.clone()

        def edit_tokens(activation: Tensor, hook: Any, place: Place) -> Tensor:
            return token_edits.apply(place, activation.flatten(2)).view(activation.shape)

        hooks: list[tuple[str, Callable[..., Any]]] = []
        hooks += [(at.lens_hook, partial(edit_tokens, place=at)) for at in token_edits.places]
        hooks += [(name, partial(hold, name=name)) for name in held_hooks]
        hooks += [(self._hook_of(edit.site), partial(self._write, edit)) for edit in edits]
        # Edited hooks are stored too, to see that each edit has landed.
        expected = kept_hooks | {name for name, _ in hooks}
        hooks += [(name, partial(store, name=name)) for name in expected]

        tokens = torch.tensor([padded], device=self._executor.device)
        mask = torch.tensor([[1] * len(prompt) + [0] * padding], device=self._executor.device)
        self._executor.bridge.run_with_hooks(tokens, fwd_hooks=hooks, attention_mask=mask)
        if missing := expected - seen.keys():
            raise Unsupported(f"it has no {min(missing)} for this model")
        return {name: seen[name] for name in kept_hooks}

    def _index(self, site: Site, indices: Sequence[int], activation: Tensor) -> tuple[Any, ...]:
        """Indexes the site in an activation that is prompt by token by head, or by feature."""
        address, size = self._layout.address(site), activation.shape[2]
        start = address.part * size // address.n_parts
        # Where heads share keys and values, there are fewer of those than parts.
        return 0, list(indices), slice(start, start + max(1, size // address.n_parts))

    def _write(self, edit: Edit, activation: Tensor, hook: Any) -> Tensor:
        edited, index = activation.clone(), self._index(edit.site, edit.indices, activation)
        part = activation[index]
        new = self._layout.address(edit.site).edited(part.flatten(1), edit.values, edit.adds)
        edited[index] = new.to(edited).reshape(part.shape)
        return edited

    def _picked(
        self, seen: _ByHookName, prompt: Prompt, site: Site, indices: Sequence[int]
    ) -> Tensor:
        address = self._layout.address(site)
        activation = seen[address.place.lens_hook]
        if address.place.stage == Stage.PATTERNS:
            activation = activation[..., : len(prompt)].transpose(1, 2)
        return address.values_in(activation[self._index(site, indices, activation)].flatten(1))
