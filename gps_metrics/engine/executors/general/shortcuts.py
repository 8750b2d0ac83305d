"""The general executor's shortcuts. Each is tried on the model at hand, and dropped if it fails.

No family is known by name. Some continue wrongly from their own cache without an error, some have
layers that read what earlier ones leave on the side, and some do either only in long prompts. So a
trial is at least as long as the prompts that it is for, and runs when a shortcut is first wanted.
"""

import math
import random
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.sites import ResidPost
from gps_metrics.engine.anatomy.architecture import dense_length, stable_length
from gps_metrics.engine.anatomy.layout import Layout, Place, Stage
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.anatomy.user_hooks import hooks_set_aside
from gps_metrics.engine.executors.general.forward_pass import (
    FEWEST_TOKENS,
    Pass,
    Prefixes,
    final_states_in_pieces,
    kernel_of,
    noting_arguments,
)
from gps_metrics.engine.executors.passes import Hooks, plain_logits
from gps_metrics.engine.executors.trials import LOGITS, TrialRun, Trials, require_same_states
from gps_metrics.engine.numerics.unembedding import logits_of
from gps_metrics.engine.request import Prompt, Unsupported

# Trials are this long, or twice that, and so on. From the second length on, they grow by it.
_SHORTEST_TRIAL, _LONG_TRIAL = 32, 256
_LAST_TOKENS = 5


class Layers:
    """The layers that run on text. A pass that skips `n` of them is given `outputs[n - 1]`."""

    def __init__(self, layout: Layout, probe: Probe) -> None:
        self.outputs = layout.places_of(ResidPost)
        self.modules = [layout.blocks[place.layer].layer for place in self.outputs]
        self._probe = probe

    def n_before(self, place: Place) -> int:
        """How many of them have ended when a pass comes to that place."""
        first_needed = place.layer + (place.stage >= Stage.LAYER_OUTPUT)
        return sum(output.layer < first_needed for output in self.outputs)

    @contextmanager
    def skipping(self, n_layers: int) -> Iterator[None]:
        """Within this block the first layers hand on their input, for a hook to replace."""
        with Temporary() as temporary:
            for layer in self.modules[:n_layers]:
                temporary.set(layer, "forward", partial(_hand_on, self._probe.n_outputs[layer]))
            yield


def _hand_on(n_outputs: int | None, hidden: Tensor, *_: Any, **__: Any) -> Any:
    return hidden if n_outputs is None else (hidden, *[None] * (n_outputs - 1))


class Shortcuts:
    """What the general executor may leave out. This one allows nothing."""

    def pads(self) -> bool:
        """Whether tokens may be added to a prompt's end, or left out there."""
        return False

    def caches(self, gradients: bool) -> bool:
        """Whether a pass may continue from the model's own cache of earlier tokens."""
        return False

    def skips(self, counts: Iterable[int], after_cache: bool) -> dict[int, int]:
        """For each count of first layers that a pass has no need of, how many it may skip."""
        return dict.fromkeys(counts, 0)


class ShortcutTrials(Trials):
    """One model's. `sample` is a short prompt, from which those of the trials are made."""

    def __init__(self, module: Any, layout: Layout, probe: Probe, sample: Prompt) -> None:
        super().__init__()
        self.module, self.layout, self.layers = module, layout, Layers(layout, probe)
        self._probe, self._sample = probe, sample
        # By attention kernel, and by the length of their trials.
        self._shortcuts: dict[tuple[str, int], Shortcuts] = {}

    def shortcuts(self, longest: int) -> Shortcuts:
        """For prompts of up to so many tokens."""
        limit = stable_length(self.module)
        if longest > limit:
            return Shortcuts()
        config = self.module.config.get_text_config()
        step = min(_LONG_TRIAL, max(_SHORTEST_TRIAL, 1 << (longest - 1).bit_length()))
        context = getattr(config, "max_position_embeddings", None) or math.inf
        length = int(min(step * math.ceil(longest / step), max(context, longest), limit))
        key = kernel_of(self.module), length
        if key not in self._shortcuts:
            self._shortcuts[key] = _TriedShortcuts(self, self._prompt(length))
        return self._shortcuts[key]

    def allows_pieces(self, longest: int) -> bool:
        """Whether prompts of up to so many tokens may run as `final_states_in_pieces`."""
        if longest > min(stable_length(self.module), dense_length(self.module)):
            return False
        return self.passes(("pieces", kernel_of(self.module)), self._try_pieces)

    @torch.no_grad()
    def _try_pieces(self) -> None:
        """It is short, since a whole pass of a long prompt is what pieces are there to avoid."""
        module, sample = self.module, self._sample
        with hooks_set_aside(module):
            states = final_states_in_pieces(module, self.layout, sample, len(sample))
            logits = logits_of(self._probe, states)
            expected = plain_logits(module, sample, len(sample))
        LOGITS.require(logits, expected, module.dtype, "its logits in pieces")

    def _prompt(self, length: int) -> Prompt:
        """It has the tokens that pad and end a text, at which some models count or start anew."""
        config = self.module.config.get_text_config()
        named = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
        vocabulary = range(len(self.module.get_input_embeddings().weight))
        special = [token for token in named if isinstance(token, int) and token in vocabulary]
        words = random.Random(0).choices(self._sample[1:], k=length)
        return (*self._sample[:3], *special, *words)[:length]


class _TriedShortcuts(Shortcuts):
    """Those that pass on `prompt`, and on another that ends differently."""

    def __init__(self, trials: ShortcutTrials, prompt: Prompt) -> None:
        self._trials, self._layers, self._prompt = trials, trials.layers, prompt
        self._other = prompt[: -2 * _LAST_TOKENS] + prompt[1 : 1 + 2 * _LAST_TOKENS]
        self._pass, self._final_state = partial(Pass, trials.module), trials.layout.final_state
        self._require_same = partial(require_same_states, trials.module, trials.layout, prompt)

    def pads(self) -> bool:
        # Sparse attention breaks ties between keys by a pass's shape, which a trial may not show.
        is_dense = len(self._prompt) <= dense_length(self._trials.module)
        return is_dense and self._passes("padding", self._try_padding)

    def caches(self, gradients: bool) -> bool:
        # A prefix is run without the tokens after it.
        if not (self.pads() and self._passes("cache", self._try_cache)):
            return False
        return not gradients or self._passes("gradients", self._try_gradients)

    def skips(self, counts: Iterable[int], after_cache: bool) -> dict[int, int]:
        unskipped = cache(partial(self._unskipped, after_cache))

        def may_skip(n_layers: int) -> bool:
            def trial() -> None:
                self._try_skipping(n_layers, *unskipped())

            return self._passes(("layers", n_layers, after_cache), trial)

        return {count: next(filter(may_skip, range(count, 0, -1)), 0) for count in set(counts)}

    def _passes(self, key: Hashable, trial: TrialRun) -> bool:
        with torch.no_grad():
            return self._trials.passes((self, key), trial)

    def _try_padding(self) -> None:
        """The first tokens are the same without those after them."""
        (whole,) = self._final_states(self._pass([self._prompt]))
        ends = _LAST_TOKENS, len(whole) - _LAST_TOKENS
        alone = [self._final_states(self._pass([self._prompt[:end]]))[0] for end in ends]
        expected = torch.cat([whole[:end] for end in ends])
        self._require_same(torch.cat(alone), expected)

    def _try_cache(self) -> None:
        """A cache serves rows in any order, and more than once."""
        prefixes, prompts = self._prefixes(), [self._other, self._prompt]
        orders = [0, 1, 0], [1]
        passes = [self._pass([prompts[n] for n in order], prefixes) for order in orders]
        with noting_arguments(self._layers.modules[0]) as of_whole:
            whole = torch.cat([self._final_states(self._pass([each])) for each in prompts])
        with noting_arguments(self._layers.modules[0]) as of_continued:
            continued = torch.cat(list(map(self._final_states, passes)))
        expected = torch.cat([whole[order, prefixes.length :] for order in orders])

        # bfloat16's rounding could hide two faults, which are therefore looked for by themselves:
        # positions that start again from 0, and a recurrent state that is kept but never read.
        positions = [each.get("position_ids") for each in (of_whole, of_continued)]
        if len({int(each.max()) for each in positions if each is not None}) > 1:
            raise Unsupported("its positions start again after a cache")
        for state in prefixes.recurrent_states:
            state.fill_(math.nan)
        if prefixes.recurrent_states and self._final_states(passes[-1]).isfinite().all():
            raise Unsupported("it does not read the recurrent state in its cache")
        self._require_same(continued, expected)

    def _try_gradients(self) -> None:
        """A cache that is written in place may spoil them."""
        passes = self._pass([self._prompt], self._prefixes()), self._pass([self._prompt])
        continued, whole = map(self._gradient, passes)
        self._require_same(continued, whole)

    def _try_skipping(self, n_layers: int, run: Pass, seen: dict[Place, Tensor]) -> None:
        """With equal shapes, not a bit may change."""
        output = self._layers.outputs[n_layers - 1]
        with self._layers.skipping(n_layers):
            states = self._final_states(run, {output: lambda _: seen[output].clone()})
        if not states.equal(seen[self._final_state]):
            raise Unsupported("its later layers read more of the first than their output")

    def _unskipped(self, after_cache: bool) -> tuple[Pass, dict[Place, Tensor]]:
        run = self._pass([self._prompt], self._prefixes() if after_cache else None)
        return run, _seen_in(run, [*self._layers.outputs, self._final_state], {})

    def _prefixes(self) -> Prefixes:
        """Of both prompts, in steps: the shortest, a long one, and one that widens the cache."""
        first_layer, prefixes = self._layers.modules[0], None
        for end in (FEWEST_TOKENS, -2 * _LAST_TOKENS, -_LAST_TOKENS):
            starts = list(dict.fromkeys([self._prompt[:end], self._other[:end]]))
            prefixes = self._pass(starts, prefixes).run_into_cache({}, first_layer)
        assert prefixes is not None
        return prefixes

    def _final_states(self, run: Pass, hooks: Hooks | None = None) -> Tensor:
        return _seen_in(run, [self._final_state], hooks or {})[self._final_state]

    @torch.enable_grad()
    def _gradient(self, run: Pass) -> Tensor:
        """Of the last final state, by the first layer's output at the last tokens."""
        leaves: list[Tensor] = []

        def as_leaf(output: Tensor) -> Tensor:
            leaves.append(output.detach().requires_grad_())
            return leaves[0].clone()

        last = self._final_states(run, {self._layers.outputs[0]: as_leaf})[0, -_LAST_TOKENS:]
        direction = torch.randn(last.shape, generator=torch.Generator().manual_seed(0))
        return torch.autograd.grad(last, leaves, direction.to(last))[0][0, -_LAST_TOKENS:]


def _seen_in(run: Pass, places: Sequence[Place], hooks: Hooks) -> dict[Place, Tensor]:
    """Each is [prompt, token, feature]."""
    seen: dict[Place, Tensor] = {}

    def note(place: Place, activation: Tensor) -> Tensor:
        seen[place] = activation.clone()
        return activation

    run.run({**hooks, **{place: partial(note, place) for place in places}})
    return seen
