"""The reference engine: one full forward pass per patch, through TransformerLens hooks."""

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from transformers.utils import logging

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import AttnOut, Head, Key, MlpOut, OfHead, Query, ResidPost, Site, Value
from gps_metrics.models.engine import Edit, Prompt, Runs, Variant
from gps_metrics.models.memory import Memory

_FINAL = "unembed.hook_in"
_HOOKS: dict[type[Site], str] = {
    Head: "attn.hook_z",
    Query: "attn.hook_q",
    Key: "attn.hook_k",
    Value: "attn.hook_v",
    AttnOut: "hook_attn_out",
    MlpOut: "hook_mlp_out",
    ResidPost: "hook_resid_post",
}


class LensEngine:
    def __init__(self, module: Any) -> None:
        verbosity = logging.get_verbosity()
        from transformer_lens.model_bridge.sources import build_bridge_from_module

        logging.set_verbosity(verbosity)  # that import silences transformers for everyone
        # The bridge rewires what it is given, so it gets a twin that shares the weights.
        twin = copy.deepcopy(module, {id(t): t for t in chain(module.parameters(), module.buffers())})
        architecture = type(module).__name__
        try:
            self._bridge = build_bridge_from_module(twin, architecture, hf_config=twin.config)
        except (ValueError, NotImplementedError) as error:
            raise CircuitError(
                f"TransformerLens cannot run {architecture}: {str(error).splitlines()[0][:200]} "
                "Use --circuit-engine=fast, and leave out the claims that need the reference."
            ) from error
        self._device = module.get_input_embeddings().weight.device

    def run(self, groups: Sequence[Sequence[Prompt]], memory: Memory | None = None) -> Iterator[tuple[range, Runs]]:
        for index, group in enumerate(groups):
            length = max(map(len, group))
            yield range(index, index + 1), _LensRuns(self._bridge, length, self._device, memory or Memory())

    def shrink(self) -> bool:
        return False


def _hook_name(site: Site) -> str:
    return f"blocks.{site.layer}.{_HOOKS[type(site)]}"


@dataclass(eq=False)
class _Unpatched:
    prompt: Prompt
    n_tokens: int  # with the padding
    activations: dict[str, Tensor]


class _LensRuns:
    """Prompts are padded on the right to one length: in bfloat16, only equal shapes give equal bits."""

    shares_prefixes = False

    def __init__(self, bridge: Any, length: int, device: torch.device, memory: Memory) -> None:
        self._bridge, self._length, self._device, self._memory = bridge, length, device, memory
        self._unpatched = {
            kept.prompt: kept.activations for kept in memory.of_kind(_Unpatched) if kept.n_tokens == length
        }

    def _forward(self, prompt: Prompt, keep: Sequence[str], edits: Sequence[Edit] = ()) -> dict[str, Tensor]:
        kept: dict[str, Tensor] = {}

        def store(name: str, activation: Tensor, hook: Any) -> None:
            kept[name] = activation

        hooks: list[tuple[str, Callable[..., Any]]] = [(_hook_name(e.site), partial(self._write, e)) for e in edits]
        hooks += [(name, partial(store, name)) for name in keep]
        tokens = torch.tensor([prompt + prompt[-1:] * (self._length - len(prompt))], device=self._device)
        self._bridge.run_with_hooks(tokens, fwd_hooks=hooks, attention_mask=torch.ones_like(tokens))
        if missing := set(keep) - set(kept):
            raise CircuitError(f"TransformerLens has no {min(missing)} for this model. Use --circuit-engine=fast.")
        return kept

    def _cells(self, site: Site, indices: Sequence[int], activation: Tensor) -> tuple[Any, ...]:
        if not isinstance(site, OfHead):
            return (0, list(indices))
        return (0, list(indices), site.head * activation.shape[2] // self._bridge.cfg.n_heads)  # heads may share keys

    def _write(self, edit: Edit, activation: Tensor, hook: Any) -> Tensor:
        edited = activation.clone()
        edited[self._cells(edit.site, edit.indices, edited)] = edit.values.to(edited)
        return edited

    def _picked(self, kept: dict[str, Tensor], site: Site, indices: Sequence[int]) -> Tensor:
        return kept[_hook_name(site)][self._cells(site, indices, kept[_hook_name(site)])]

    def _activations(self, prompt: Prompt) -> dict[str, Tensor]:
        if prompt not in self._unpatched:
            layers = range(len(self._bridge.blocks))
            names = [f"blocks.{n}.{hook}" for n in layers for hook in ("attn.hook_z", "hook_resid_post")]
            self._memory.make_room(self._length)
            self._unpatched[prompt] = self._forward(prompt, [*names, _FINAL])
            self._memory.keep(_Unpatched(prompt, self._length, self._unpatched[prompt]))
        return self._unpatched[prompt]

    def read(self, prompt: Prompt, site: Site, indices: Sequence[int]) -> Tensor:
        known = self._activations(prompt)
        if _hook_name(site) not in known:
            known |= self._forward(prompt, [_hook_name(type(site)(n)) for n in range(len(self._bridge.blocks))])
        return self._picked(known, site, indices)

    def attention(self, prompt: Prompt, head: Head) -> Tensor:
        name = f"blocks.{head.layer}.attn.hook_pattern"
        return self._forward(prompt, [name])[name][0, head.head, : len(prompt), : len(prompt)]

    def finish(self, variants: Sequence[Variant], done: Callable[[int], object]) -> Tensor:
        finals = []
        for variant in variants:
            prompt, edits = (
                variant.prompt,
                self._along_paths(variant) if variant.edits and variant.receivers else variant.edits,
            )
            kept = self._forward(prompt, [_FINAL], edits) if edits else self._activations(prompt)
            finals.append(kept[_FINAL][0, len(prompt) - 1].clone())
            done(1)
        return torch.stack(finals)

    def _along_paths(self, variant: Variant) -> list[Edit]:
        """Edits that have the effect of the variant's path patch."""
        prompt, everywhere = variant.prompt, range(len(variant.prompt))
        heads = [Head(layer, n) for layer in range(len(self._bridge.blocks)) for n in range(self._bridge.cfg.n_heads)]
        held = [Edit(head, everywhere, self.read(prompt, head, everywhere)) for head in heads]
        reached = self._forward(prompt, [_hook_name(site) for site, _ in variant.receivers], [*held, *variant.edits])
        arrived = [Edit(site, indices, self._picked(reached, site, indices)) for site, indices in variant.receivers]
        edits = [edit for edit in arrived if not isinstance(edit.site, OfHead)]
        # An edit of shared keys would reach other heads too. So each receiver gets a run, and gives its output.
        for head in heads:
            if own := [edit for edit in arrived if edit.site.name[:-1] == head.name]:
                kept = self._forward(prompt, [_hook_name(head)], [*edits, *own])
                edits.append(Edit(head, everywhere, self._picked(kept, head, everywhere)))
        return edits
