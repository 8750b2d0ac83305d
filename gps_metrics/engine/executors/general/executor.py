"""The general executor: any request, as forward passes of the model itself with hooks.

It is differentiable, and assumes nothing about what a layer does. What it leaves out of a pass, it
first tries on the model (`shortcuts.py`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from gps_metrics.engine.anatomy.layout import BY_KEY, Layout, Place, Stage
from gps_metrics.engine.anatomy.stored_weights import first_quantised_part
from gps_metrics.engine.anatomy.temporary import in_one_thread
from gps_metrics.engine.anatomy.user_hooks import first_users_part
from gps_metrics.engine.batching import split
from gps_metrics.engine.executors.general.forward_pass import (
    CACHED_SHARE,
    FEWEST_TOKENS,
    LONGEST_WHOLE,
    Pass,
    is_worth_a_pass,
)
from gps_metrics.engine.executors.general.runs import GeneralRuns, RequestHooks
from gps_metrics.engine.executors.general.shortcuts import Layers, Shortcuts, ShortcutTrials
from gps_metrics.engine.executors.general.unpatched import UnpatchedPasses
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.request import Needs, Prompt, PromptGroup, Request, Runs, longest_in
from gps_metrics.engine.text.positions import count_shared

# Where only final states are kept, a batch is this many passes long, so that equal lengths meet.
_PASSES_WITHOUT_SITES = 8


@in_one_thread
def needs_plain_passes(module: Any) -> bool:
    """Whether its passes may depend on more than a prompt and the weights that can be read.

    The user's hooks and modules may be written for a batch of one, and a quantised layer may round
    a whole batch by one scale. So no two prompts share a pass, and no pass is reused or cut short.
    """
    return bool(first_users_part(module) or first_quantised_part(module))


def reads_long_texts(groups: Sequence[PromptGroup], needs: Needs) -> bool:
    """Whether the work is of the kind that this executor runs in pieces, to save memory."""
    return needs.only_final_states and longest_in(groups) > LONGEST_WHOLE


class GeneralExecutor:
    """Without `trials` it takes no shortcuts."""

    def __init__(
        self, module: Any, layout: Layout, memory: Memory, trials: ShortcutTrials | None = None
    ) -> None:
        self.module, self.layout, self.memory, self.trials = module, layout, memory, trials

    def needs_eager_attention(self, needs: Needs) -> bool:
        return any(
            self.layout.address(site).place.point.needs_eager_attention for site in needs.sites
        )

    def batches(
        self, groups: Sequence[PromptGroup], needs: Needs
    ) -> Iterator[tuple[list[int], Runs]]:
        longest, may_share = longest_in(groups), not needs_plain_passes(self.module)
        needs = replace(needs, n_keys=max(needs.n_keys, longest))
        in_pieces = may_share and self._runs_in_pieces(groups, needs)
        # The other shortcuts' trials are whole passes of the prompts' length.
        shortcuts = self.shortcuts(longest) if may_share and not in_pieces else Shortcuts()
        shared_start = self._shared_start(groups, needs, shortcuts)
        sites = () if needs.only_final_states else needs.sites
        places = {self.layout.address(site).place for site in sites}
        may_skip_to = {place for place in places if place.stage != Stage.WEIGHTS}
        layers = self._layers_to_skip(may_skip_to, needs) if may_share else None
        # Patterns grow with the square of the length, so they are read when asked for.
        places = {place for place in places if place.stage not in BY_KEY}
        places |= {self.layout.final_state, *(layers.outputs if layers else ())}
        most_tokens = self.memory.tokens_at_once if may_share else 0
        unpatched = UnpatchedPasses(
            self.module,
            self.layout,
            self.memory,
            shortcuts,
            places,
            shared_start,
            most_tokens,
            in_pieces,
        )

        def n_tokens(index: int, _: object) -> float:
            n_spared = (1 - CACHED_SHARE) * len(shared_start)
            return sum(len(prompt) - n_spared for prompt in groups[index])

        most_in_batch = self.memory.tokens_at_once * (1 if needs.sites else _PASSES_WITHOUT_SITES)
        for batch in split(range(len(groups)), most_in_batch, n_tokens):
            prompts = [prompt for index in batch for prompt in groups[index]]
            at_once = self.tokens_for(needs)
            run = self.run_requests
            yield batch, GeneralRuns(prompts, needs, unpatched, layers, run, at_once, may_share)

    def shortcuts(self, longest: int) -> Shortcuts:
        """Those that it may take with prompts of up to so many tokens."""
        return self.trials.shortcuts(longest) if self.trials else Shortcuts()

    def tokens_for(self, needs: Needs) -> int:
        """How many tokens a pass with edits may compute."""
        return self.memory.tokens_for(needs)

    def run_requests(
        self, requests: Sequence[Request], run: Pass, hooks: RequestHooks, skipped: Place | None
    ) -> None:
        """One pass, with a row for each request. Layers up to the output `skipped` do nothing."""
        run.run(hooks.all_after(skipped))

    def _runs_in_pieces(self, groups: Sequence[PromptGroup], needs: Needs) -> bool:
        if not (self.trials and reads_long_texts(groups, needs)):
            return False
        return self.trials.allows_pieces(longest_in(groups))

    def _shared_start(
        self, groups: Sequence[PromptGroup], needs: Needs, shortcuts: Shortcuts
    ) -> Prompt:
        """The tokens that all prompts begin with, if it pays to run them only once."""
        prompts = {prompt for group in groups for prompt in group}
        starts = [prompt[:-FEWEST_TOKENS] for prompt in prompts] or [()]
        shared = reduce(lambda one, other: one[: count_shared(one, other)], starts)
        n_saved = len(shared) * (len(prompts) - 1)
        pays = len(shared) >= FEWEST_TOKENS and is_worth_a_pass(n_saved, self.memory)
        return shared if pays and shortcuts.caches(needs.gradients) else ()

    def _layers_to_skip(self, places: set[Place], needs: Needs) -> Layers | None:
        """The model's, unless no pass could skip any. A pass by edges needs every source."""
        if needs.edges or needs.only_final_states or not self.trials:
            return None
        layers = self.trials.layers
        has_layers_before = any(map(layers.n_before, places))
        # The shortest trial shows whether their outputs can be kept and put back at all.
        can_skip = has_layers_before and self.shortcuts(longest=1).skips([1], after_cache=False)[1]
        return layers if can_skip else None
