"""Forward passes of the model itself, with visits at some places, as far as the unembedding."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch

from gps_metrics.engine.anatomy.layout import Place
from gps_metrics.engine.anatomy.points import PassShape, Visit
from gps_metrics.engine.anatomy.user_hooks import first_hooked_part
from gps_metrics.engine.request import Prompt

Visits = Mapping[Place, Visit]


class FarEnough(Exception):
    """A hook raises this to end a pass that has given what was wanted."""


def visiting(visits: Visits, shape: PassShape) -> ExitStack:
    """Hooks for all the visits, to be used in a `with` statement."""
    with ExitStack() as hooks:
        for place, visit in visits.items():
            hooks.enter_context(place.point.visiting(visit, shape, place.description))
        return hooks.pop_all()


def run_pass(module: Any, prompts: Sequence[Prompt], visits: Visits) -> None:
    """One pass of prompts that are equally long."""
    tokens = torch.tensor(prompts, device=module.get_input_embeddings().weight.device)

    def stop(*_: Any) -> None:
        raise FarEnough

    stopping = module.get_output_embeddings().register_forward_pre_hook(stop, prepend=True)
    with stopping, visiting(visits, PassShape(*tokens.shape)), suppress(FarEnough):
        module.forward(input_ids=tokens, use_cache=False)


class Passes:
    """Divides prompts into passes of `tokens_at_once` tokens at most."""

    def __init__(self, module: Any, tokens_at_once: int) -> None:
        self.module = module
        self.kernel: str = module.config.get_text_config()._attn_implementation
        # The user's hooks may be written for a batch of one.
        self._tokens_at_once = 0 if first_hooked_part(module) else tokens_at_once

    def split(self, prompts: dict[int, Prompt]) -> Iterator[list[int]]:
        """The keys of `prompts`, in lists that can each be one pass."""
        by_length: dict[int, list[int]] = defaultdict(list)
        for number, prompt in prompts.items():
            by_length[len(prompt)].append(number)
        for length, numbers in by_length.items():
            at_once = max(1, self._tokens_at_once // length)
            for start in range(0, len(numbers), at_once):
                yield numbers[start : start + at_once]
