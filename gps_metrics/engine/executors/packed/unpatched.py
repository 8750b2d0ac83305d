"""The unpatched run of a batch of prompts, in which tokens that they share are computed once."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gps_metrics.engine.anatomy.layout import WITHIN_ATTENTION, Address, Layout, Place, Stage
from gps_metrics.engine.anatomy.points import PassShape
from gps_metrics.engine.executors.packed.packing import (
    Decoder,
    KeyValueCache,
    Pack,
    from_heads,
    up_to_heads,
)
from gps_metrics.engine.executors.passes import FarEnough, Hooks, hooking
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.numerics.transfers import index_for, take
from gps_metrics.engine.reading import Tokens
from gps_metrics.engine.request import Prompt, Readout, Request, Unsupported

_ROOT = -1


class PrefixTree:
    """Nodes are numbered from 0, in the order in which they were added."""

    def __init__(self) -> None:
        self._child: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self._child)

    @property
    def tokens(self) -> list[int]:
        """Each node's token."""
        return [token for _, token in self._child]

    def add(self, prompt: Prompt) -> list[int]:
        """The node of each of the prompt's tokens."""
        nodes = self.find(prompt)
        for token in prompt[len(nodes) :]:
            parent = nodes[-1] if nodes else _ROOT
            nodes.append(len(self))
            self._child[parent, token] = nodes[-1]
        return nodes

    def find(self, prompt: Prompt) -> list[int]:
        """The nodes of as much of the prompt's start as the tree has."""
        nodes, node = [], _ROOT
        for token in prompt:
            if (child := self._child.get((node, token))) is None:
                break
            nodes.append(node := child)
        return nodes


@dataclass
class _LayerActivations:
    heads: Tensor  # [row, feature]
    keys: Tensor  # [1, head, row, feature]
    values: Tensor  # the same
    output: Tensor  # [row, feature]

    def take(self, rows: list[int]) -> "_LayerActivations":
        index = index_for(self.keys, rows)
        keys, values = self.keys[:, :, index], self.values[:, :, index]
        return _LayerActivations(take(self.heads, index), keys, values, take(self.output, index))


def _joined(parts: Sequence[_LayerActivations]) -> _LayerActivations:
    return _LayerActivations(
        torch.cat([part.heads for part in parts]),
        torch.cat([part.keys for part in parts], dim=2),
        torch.cat([part.values for part in parts], dim=2),
        torch.cat([part.output for part in parts]),
    )


class ActivationCache:
    """Every layer's activations, with a row for each distinct prefix of the prompts.

    `rows[prompt]` has the row of each of a prompt's tokens, and `positions` each row's token
    index. Rows that a cache in `memory` has are copied from it, and come first. Of a layer's inside
    after its heads, the `places` are kept, and any other is computed again when it is read.
    """

    @torch.no_grad()
    def __init__(
        self,
        decoder: Decoder,
        layout: Layout,
        prompts: Sequence[Prompt],
        memory: Memory,
        places: Collection[Place],
    ) -> None:
        self.decoder, self._layout, self._tree = decoder, layout, PrefixTree()
        self._places = places
        self._after_heads: dict[Place, Tensor] = {}  # the last rows, until one is read
        self._in_attention: dict[Place, Tensor] = {}
        prompts = list(dict.fromkeys(prompts))
        self._layers = self._recall(prompts, memory)
        n_recalled = len(self._tree)
        self.rows = {prompt: self._tree.add(prompt) for prompt in prompts}
        self.n_tokens = len(self._tree)

        self.arguments = decoder.arguments(max(prompts, key=len))
        self.positions = np.empty(self.n_tokens, dtype=np.int64)
        for rows in self.rows.values():
            self.positions[rows] = range(len(rows))
        self._tokens = self._tree.tokens
        self._token_edits = TokenEdits(layout, self._tokens)
        self._embeddings = self._embed(prompts)
        for place in self._token_edits.places:
            if place.stage == Stage.EMBEDDING:
                self._embeddings = self._token_edits.apply(place, self._embeddings)
        if n_recalled < self.n_tokens:
            memory.make_room(self.n_tokens)
            pack = self.pack_of(np.arange(self.n_tokens), self._visible(n_recalled))
            self._compute(pack, torch.arange(n_recalled, self.n_tokens))
            memory.keep(self)

    def pack_of(self, rows: NDArray[np.int64], visible: NDArray[np.bool_]) -> Pack:
        """A `Pack` whose cached tokens and own ones stand for those rows."""
        tokens = [self._tokens[row] for row in rows.tolist()]
        return Pack(self.arguments, tokens, self.positions[rows], visible)

    def entering(self, layer: int) -> Tensor:
        """The residual stream that enters a layer, or, one past the last, the final norm."""
        return self._layers[layer - 1].output if layer else self._embeddings

    def heads(self, layer: int) -> Tensor:
        """The outputs of a layer's heads, side by side."""
        return self._layers[layer].heads

    def keys_and_values(self, layer: int, rows: Tensor) -> KeyValueCache:
        """What later tokens attend to at those rows."""
        known = self._layers[layer]
        index = index_for(known.keys, rows)
        return KeyValueCache(known.keys.index_select(2, index), known.values.index_select(2, index))

    def up_to_heads(
        self,
        layer: int,
        rows: Tensor,
        hidden: Tensor,
        pack: Pack,
        earlier: KeyValueCache,
        hooks: Hooks,
    ) -> Tensor:
        """Run a layer's first half on a pack's first tokens, which stand for those `rows`."""
        hooks = self._token_edits.before(
            hooks, rows, lambda at: (at.layer, at.stage) == (layer, Stage.HEADS)
        )
        arguments = pack.arguments(layer, len(hidden), earlier)
        return up_to_heads(self.decoder.blocks[layer], hidden, arguments, hooks, pack)

    def from_heads(
        self, layer: int, rows: Tensor, hidden: Tensor, heads: Tensor, hooks: Hooks
    ) -> Tensor:
        """Run a layer's second half on tokens that stand for those `rows`."""
        hooks = self._token_edits.before(
            hooks, rows, lambda at: at.layer == layer and at.stage > Stage.HEADS
        )
        return from_heads(self.decoder.blocks[layer], hidden, heads, self.arguments[layer], hooks)

    def read(self, prompt: Prompt, address: Address, indices: Sequence[int]) -> Tensor:
        """A site's activations, with a row for each token index."""
        place = address.place
        if place.stage == Stage.WEIGHTS:
            return address.read(self.weights(place, [(prompt, indices)])[0], slice(None))
        rows = self.rows[prompt]
        return address.read(self.at(place), [rows[index] for index in indices])

    def answer(self, request: Request, readout: Readout) -> Tensor:
        """What the readout gives in each of the request's runs, where no edit reaches it."""
        indices = list(readout.indices) * request.n_runs
        return self.read(request.prompt, self._layout.address(readout.site), indices)

    def at(self, place: Place) -> Tensor:
        """[row, feature], at any place but the patterns."""
        if place.stage in WITHIN_ATTENTION:
            return self._computed_in_attention(place)
        if place.stage == Stage.AFTER_HEADS:
            return self._computed_after_heads(place)
        if place.stage == Stage.HEADS:
            return self.heads(place.layer)
        return self.entering(0 if place.stage == Stage.EMBEDDING else place.layer + 1)

    def _recall(self, prompts: list[Prompt], memory: Memory) -> list[_LayerActivations]:
        """Add the prefixes that are in memory to the tree, and give every layer's rows for them."""
        recalled: list[tuple[ActivationCache, list[int]]] = []
        for earlier in memory.passes(ActivationCache):
            wanted: list[int] = []
            for prompt in prompts:
                their_rows = earlier._tree.find(prompt)
                wanted += their_rows[len(self._tree.find(prompt)) :]
                self._tree.add(prompt[: len(their_rows)])
            if wanted:
                recalled.append((earlier, wanted))
                memory.keep(earlier)
        layers = range(len(self.decoder.blocks)) if recalled else ()
        return [_joined([cache._layers[n].take(rows) for cache, rows in recalled]) for n in layers]

    def _embed(self, prompts: list[Prompt]) -> Tensor:
        embeddings = None
        for prompt, padded in zip(prompts, self.decoder.embed(prompts), strict=True):
            if embeddings is None:
                embeddings = padded.new_empty(self.n_tokens, padded.shape[1])
            embeddings[index_for(embeddings, self.rows[prompt])] = padded[: len(prompt)]
        assert embeddings is not None, "a batch has a prompt"
        return embeddings

    def _visible(self, first_row: int) -> NDArray[np.bool_]:
        """For each row from `first_row` on, whether each row is a token up to it in its prompt."""
        in_prompt = np.zeros((len(self.rows), self.n_tokens), dtype=bool)
        prompt_of_row = np.empty(self.n_tokens, dtype=np.int64)
        for number, rows in enumerate(self.rows.values()):
            in_prompt[number, rows] = True
            prompt_of_row[rows] = number
        is_not_later = self.positions <= self.positions[first_row:, None]
        return in_prompt[prompt_of_row[first_row:]] & is_not_later

    def _compute(self, pack: Pack, rows: Tensor) -> None:
        """Add those rows to the ones that were recalled, in every layer."""
        recalled, self._layers, hidden = self._layers, [], take(self._embeddings, rows)
        for layer in range(len(self.decoder.blocks)):
            old = recalled.pop(0) if recalled else None
            cache = KeyValueCache(old.keys, old.values) if old else KeyValueCache()
            heads = self.up_to_heads(layer, rows, hidden, pack, cache, {})
            kept = (at for at in self._places if (at.layer, at.stage) == (layer, Stage.AFTER_HEADS))
            keeping = {place: partial(self._keep, place) for place in kept}
            hidden = self.from_heads(layer, rows, hidden, heads, keeping)
            if cache.keys is None or cache.values is None:
                raise Unsupported(f"layer {layer} bypasses its cache")
            all_heads = torch.cat([old.heads, heads]) if old else heads
            output = torch.cat([old.output, hidden]) if old else hidden
            self._layers.append(_LayerActivations(all_heads, cache.keys, cache.values, output))

    def _keep(self, place: Place, activation: Tensor) -> Tensor:
        """A hook. Its rows go before those that are kept there."""
        later = [self._after_heads[place]] if place in self._after_heads else []
        self._after_heads[place] = torch.cat([activation[0], *later])
        return activation

    def _computed_after_heads(self, place: Place) -> Tensor:
        """Rows that were recalled, or not kept, are computed when they are first read."""
        kept = self._after_heads.get(place)
        if n_rows := self.n_tokens - (0 if kept is None else kept.shape[0]):
            layer, keeping = place.layer, {place: partial(self._keep, place)}
            hidden, heads = self.entering(layer)[:n_rows], self.heads(layer)[:n_rows]
            with torch.no_grad():
                self.from_heads(layer, torch.arange(n_rows), hidden, heads, keeping)
        return self._after_heads[place]

    @torch.no_grad()
    def _computed_in_attention(self, place: Place) -> Tensor:
        """When one is first read, that layer attends again for all its `places` of that stage."""

        def keep(at: Place, activation: Tensor) -> Tensor:
            self._in_attention[at] = activation[0].clone()
            return activation

        if place not in self._in_attention:
            layer, rows = place.layer, torch.arange(self.n_tokens)
            alike = (at for at in self._places if (at.layer, at.stage) == (layer, place.stage))
            hooks = {at: partial(keep, at) for at in [place, *alike]}
            self.up_to_heads(layer, rows, self.entering(layer), self._whole, KeyValueCache(), hooks)
        return self._in_attention[place]

    @cached_property
    def _whole(self) -> Pack:
        return self.pack_of(np.arange(self.n_tokens), self._visible(0))

    @torch.no_grad()
    def weights(self, place: Place, asked: Sequence[Tokens]) -> list[Tensor]:
        """For some queries of each prompt, a layer's attention weights as [query, head * key].

        Only those queries are computed again. They attend to the cached keys, and not their own.
        """
        queries = [self.rows[prompt][index] for prompt, indices in asked for index in indices]
        in_prompt = np.zeros((len(asked), self.n_tokens + len(queries)), dtype=bool)
        for number, (prompt, _) in enumerate(asked):
            in_prompt[number, self.rows[prompt]] = True
        counts, layer, seen = [len(indices) for _, indices in asked], place.layer, []
        pack = self.pack_of(np.r_[: self.n_tokens, queries], in_prompt.repeat(counts, axis=0))

        def store(activation: Tensor) -> NoReturn:
            seen.append(activation[0].unflatten(1, (-1, in_prompt.shape[1])))
            raise FarEnough

        known = KeyValueCache(self._layers[layer].keys, self._layers[layer].values)
        arguments = pack.arguments(layer, len(queries), known)
        shape = PassShape(1, len(queries), self.n_tokens)
        with hooking({place: store}, shape), suppress(FarEnough):
            arguments.run(self.decoder.blocks[layer].layer, take(self.entering(layer), queries))
        by_prompt = zip(asked, seen[0].split(counts), strict=True)
        return [
            its.index_select(2, index_for(its, self.rows[prompt])).flatten(1)
            for (prompt, _), its in by_prompt
        ]
