"""One call of transformers' `generate`, with each token's edits made in whichever pass has it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import wraps
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessor, LogitsProcessorList, TopPLogitsWarper

from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.anatomy.points import PassShape
from gps_metrics.engine.anatomy.temporary import Temporary
from gps_metrics.engine.executors.passes import hooking
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.generation.openings import Openings
from gps_metrics.engine.numerics.settings import quiet_transformers
from gps_metrics.engine.numerics.transfers import to_device
from gps_metrics.engine.numerics.unembedding import product_in_float32, require_finite
from gps_metrics.engine.request import Prompt, Unsupported

_COLDEST = 1e-20  # as good as greedy, and float32 can still divide by it


@dataclass(frozen=True)
class Decoding:
    """At a `temperature` of 0 it is greedy. `model` is what errors call the model."""

    max_tokens: int
    temperature: float
    top_p: float
    model: str


class Chooser(LogitsProcessor):
    """It makes the token that a row is to take the largest, for a greedy loop.

    To sample, it adds Gumbel noise from a generator of that row's own.
    """

    def __init__(self, decoding: Decoding, seeds: Sequence[int]) -> None:
        self._decoding = decoding
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        # Of each step's logits, to be looked at when all are done, so that no step waits for a GPU.
        self.extremes: list[Tensor] = []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        decoding = self._decoding
        self.extremes.extend(scores.aminmax())
        if not decoding.temperature:
            return scores
        below_best = scores - scores.amax(dim=1, keepdim=True)
        scores = below_best / max(decoding.temperature, _COLDEST)
        if decoding.top_p < 1:
            scores = TopPLogitsWarper(decoding.top_p)(input_ids, scores)
        uniform = torch.stack([torch.rand(scores.shape[1], generator=g) for g in self._generators])
        return scores - to_device(uniform.log().neg().log(), scores.device)


class Start(NamedTuple):
    """A prompt to continue. `later` stand for the tokens to come, and carry their edits."""

    prompt: Prompt
    later: Prompt
    seed: int


class Written(NamedTuple):
    """The new tokens, with any that ended the text, and the final state that chose each."""

    tokens: list[int]
    states: Tensor


class PromptBatch:
    """Its prompts are padded on the left. Without a cache, each step is a plain, whole pass.

    Its first pass has the `n_last` tokens of each row, and the `openings` before those run ahead.
    """

    def __init__(
        self, module: Any, layout: Layout, starts: Sequence[Start], uses_cache: bool, n_last: int
    ) -> None:
        self._module, self._layout, self.starts = module, layout, starts
        self.uses_cache, self.n_last = uses_cache, n_last
        self.length = max(len(start.prompt) for start in starts)
        self.n_pads = [self.length - len(start.prompt) for start in starts]
        self.openings = Openings([start.prompt for start in starts])
        self._states: list[Tensor] = []  # for each step, [row, feature]

    def generate(self, decoding: Decoding, ends: list[int]) -> list[Written]:
        """`ends` are the tokens that end a text."""
        module, padding = self._module, ends[0] if ends else 0
        # A checkpoint's own settings may sample, or penalise repeats, and so are set aside.
        config = GenerationConfig(
            max_new_tokens=decoding.max_tokens,
            do_sample=False,
            use_cache=self.uses_cache,
            eos_token_id=ends or None,
            pad_token_id=padding,
        )
        rows = [
            (padding,) * n + start.prompt + start.later
            for n, start in zip(self.n_pads, self.starts, strict=True)
        ]
        tokens = torch.tensor([row[: self.length] for row in rows])
        mask = (torch.arange(self.length) >= torch.tensor(self.n_pads)[:, None]).long()
        device, unembedding = module.get_input_embeddings().weight.device, self._unembedding
        chooser = Chooser(decoding, [start.seed for start in self.starts])
        ahead = {}
        if self.n_last < self.length:
            ahead["past_key_values"] = self.openings.cache(module, self._layout, self.n_last)
        with Temporary() as temporary, quiet_transformers(), product_in_float32(unembedding):
            temporary.set(module, "generation_config", config)
            temporary.set(module, "forward", self._with_edits(module.forward, rows))
            temporary.pre_hook(unembedding, self._note_state, first=True)
            sequences = module.generate(
                input_ids=to_device(tokens, device),
                attention_mask=to_device(mask, device),
                generation_config=config,
                logits_processor=LogitsProcessorList([chooser]),
                **ahead,
            )
        require_finite(torch.stack(chooser.extremes), decoding.model)
        states = torch.stack(self._states, dim=1)
        by_row = [_up_to_end(row, ends) for row in sequences[:, self.length :].tolist()]
        return [Written(row, its[: len(row)]) for row, its in zip(by_row, states, strict=True)]

    @property
    def _unembedding(self) -> Any:
        return self._module.get_output_embeddings()

    def _note_state(self, _: object, inputs: tuple[Tensor, ...]) -> None:
        self._states.append(inputs[0][:, -1].clone())

    def _with_edits(self, forward: Any, rows: Sequence[Prompt]) -> Any:
        @wraps(forward)  # transformers reads its signature
        def edited(input_ids: Tensor, **options: Any) -> Any:
            end = self.length + len(self._states)
            n_cached = end - input_ids.shape[1]
            if not self.uses_cache:
                if n_cached:
                    raise Unsupported("transformers' loop gives it only a part of each prompt")
                options = {"use_cache": False, "logits_to_keep": 1}
            edits = TokenEdits(self._layout, chain.from_iterable(row[n_cached:end] for row in rows))
            with hooking(edits.before({}), PassShape(len(rows), end - n_cached, n_cached)):
                return forward(input_ids=input_ids, **options)

        return edited


def _up_to_end(tokens: list[int], ends: Sequence[int]) -> list[int]:
    first_end = next((index for index, token in enumerate(tokens) if token in ends), len(tokens))
    return tokens[: first_end + 1]
