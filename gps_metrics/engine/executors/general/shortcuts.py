"""The general executor's shortcuts. Each is tried on the model at hand, and dropped if it fails.

No family is known by name. Some continue wrongly from their own cache without an error, some have
layers that read what earlier ones leave on the side, and some do either only in long prompts. So a
trial is at least as long as the prompts that it is for, and runs when a shortcut is first wanted.
"""

import math
import random
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from gps_metrics.engine.anatomy.architecture import dense_length, stable_length
from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.executors.general.forward_pass import (
    FEWEST_TOKENS,
    Pass,
    Prefixes,
    kernel_of,
    noting_arguments,
)
from gps_metrics.engine.executors.general.skipping import Layers
from gps_metrics.engine.executors.passes import Visits
from gps_metrics.engine.executors.rounding import Rounding, largest_error
from gps_metrics.engine.memory import is_out_of_memory
from gps_metrics.engine.numerics.settings import quiet_transformers
from gps_metrics.engine.request import Prompt

# Trials are this long, or twice that, and so on. From the second length on, they grow by it.
_SHORTEST_TRIAL, _LONG_TRIAL = 32, 256
_LAST_TOKENS = 5
# The error that any one token may have in any model, as a share of the spread.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.08}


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


class Trials:
    """One model's shortcuts, by attention kernel and by the length of its prompts."""

    def __init__(self, module: Any, layout: Layout, probe: Probe, sample: Prompt) -> None:
        self.module, self.final_state = module, layout.final_state
        self.layers, self.rounding = Layers(layout, probe), Rounding(module, layout)
        self._sample = sample
        self._shortcuts: dict[tuple[str, int], Shortcuts] = {}
        self._has_passed: dict[Hashable, bool] = {}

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

    def passes(self, key: Hashable, trial: Callable[[], bool]) -> bool:
        """The outcome of a trial, which runs once. An unknown model may break one in any way."""
        if key not in self._has_passed:
            try:
                with torch.no_grad(), quiet_transformers():
                    self._has_passed[key] = trial()
            except Exception as error:
                if is_out_of_memory(error):
                    return False  # for now
                self._has_passed[key] = False
        return self._has_passed[key]

    def are_close(self, states: Tensor, expected: Tensor, prompt: Prompt) -> bool:
        """Whether no token's error is more than rounding. Both are [..., token, feature].

        They are of that `prompt`, or of others like it.
        """
        error = largest_error(states, expected)
        is_small = error <= _TOLERANCE[self.module.dtype]
        return is_small or self.rounding.explains(error, prompt)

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

    def __init__(self, trials: Trials, prompt: Prompt) -> None:
        self._trials, self._layers, self._prompt = trials, trials.layers, prompt
        self._other = prompt[: -2 * _LAST_TOKENS] + prompt[1 : 1 + 2 * _LAST_TOKENS]
        self._pass = partial(Pass, trials.module)

    def pads(self) -> bool:
        # Sparse attention breaks ties between keys by a pass's shape, which a trial may not show.
        is_dense = len(self._prompt) <= dense_length(self._trials.module)
        return is_dense and self._trials.passes((self, "padding"), self._try_padding)

    def caches(self, gradients: bool) -> bool:
        passes = self._trials.passes
        # A prefix is run without the tokens after it.
        if not (self.pads() and passes((self, "cache"), self._try_cache)):
            return False
        return not gradients or passes((self, "gradients"), self._try_gradients)

    def skips(self, counts: Iterable[int], after_cache: bool) -> dict[int, int]:
        unskipped = cache(partial(self._unskipped, after_cache))

        def may_skip(n_layers: int) -> bool:
            def trial() -> bool:
                return self._try_skipping(n_layers, *unskipped())

            return self._trials.passes((self, "layers", n_layers, after_cache), trial)

        return {count: next(filter(may_skip, range(count, 0, -1)), 0) for count in set(counts)}

    def _try_padding(self) -> bool:
        """The first tokens are the same without those after them."""
        (whole,) = self._final_states(self._pass([self._prompt]))
        ends = _LAST_TOKENS, len(whole) - _LAST_TOKENS
        alone = [self._final_states(self._pass([self._prompt[:end]]))[0] for end in ends]
        expected = torch.cat([whole[:end] for end in ends])
        return self._trials.are_close(torch.cat(alone), expected, self._prompt)

    def _try_cache(self) -> bool:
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
            return False
        for state in prefixes.recurrent_states:
            state.fill_(math.nan)
        if prefixes.recurrent_states and self._final_states(passes[-1]).isfinite().all():
            return False
        return self._trials.are_close(continued, expected, self._prompt)

    def _try_gradients(self) -> bool:
        """A cache that is written in place may spoil them."""
        passes = self._pass([self._prompt], self._prefixes()), self._pass([self._prompt])
        continued, whole = map(self._gradient, passes)
        return self._trials.are_close(continued, whole, self._prompt)

    def _try_skipping(self, n_layers: int, run: Pass, seen: dict[Place, Tensor]) -> bool:
        """With equal shapes, not a bit may change."""
        output = self._layers.outputs[n_layers - 1]
        with self._layers.skipping(n_layers):
            states = self._final_states(run, {output: lambda _: seen[output].clone()})
        return states.equal(seen[self._trials.final_state])

    def _unskipped(self, after_cache: bool) -> tuple[Pass, dict[Place, Tensor]]:
        run = self._pass([self._prompt], self._prefixes() if after_cache else None)
        return run, _seen_in(run, [*self._layers.outputs, self._trials.final_state], {})

    def _prefixes(self) -> Prefixes:
        """Of both prompts, in steps: the shortest, a long one, and one that widens the cache."""
        first_layer, prefixes = self._layers.modules[0], None
        for end in (FEWEST_TOKENS, -2 * _LAST_TOKENS, -_LAST_TOKENS):
            starts = list(dict.fromkeys([self._prompt[:end], self._other[:end]]))
            prefixes = self._pass(starts, prefixes).run_into_cache({}, first_layer)
        assert prefixes is not None
        return prefixes

    def _final_states(self, run: Pass, visits: Visits | None = None) -> Tensor:
        final_state = self._trials.final_state
        return _seen_in(run, [final_state], visits or {})[final_state]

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


def _seen_in(run: Pass, places: Sequence[Place], visits: Visits) -> dict[Place, Tensor]:
    """Each is [prompt, token, feature]."""
    seen: dict[Place, Tensor] = {}

    def note(place: Place, activation: Tensor) -> Tensor:
        seen[place] = activation.clone()
        return activation

    run.run({**visits, **{place: partial(note, place) for place in places}})
    return seen
