"""A language model, ready for experiments."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.pairs import Pair, by_item
from gps_metrics.data.sites import Head, OfHead, ResidPost, Site
from gps_metrics.models.architecture import UnsupportedLayout, logits_of, measuring
from gps_metrics.models.engine import Engine
from gps_metrics.models.hardware import is_out_of_memory
from gps_metrics.models.lens import LensEngine
from gps_metrics.models.memory import Memory
from gps_metrics.models.plain import checked_fast_engine, require_finite
from gps_metrics.models.tokens import Encoder, Item, require_vocabulary

ENGINES = ("fast", "transformer_lens")
_SELF_CHECK_TEXT = "1 2 3 4 5 6 7 8 9 0"
# Three batches of a dozen few-shot pairs: 0.6 GB for a 1.7B model in bfloat16, and 2.6 GB for gemma-3-27b.
_REUSED_TOKENS = 1600


def require_engine(name: str) -> str:
    if name not in ENGINES:
        raise CircuitError(f'There is no engine "{name}". Use one of: {", ".join(ENGINES)}.')
    return name


class Model:
    """Made by `load_model`. `module` and `tokenizer` are the transformers objects."""

    def __init__(
        self, module: Any, tokenizer: Any, *, source: str, revision: str | None, bos: bool | None, engine: str
    ) -> None:
        config = module.config.get_text_config()
        self.module, self.tokenizer, self.source, self.revision = module, tokenizer, source, revision
        self.base: str | None = None  # what a LoRA adapter was merged into
        self.engine = require_engine(engine)
        self.n_layers: int = config.num_hidden_layers
        self.n_heads: int = config.num_attention_heads
        self.dtype = str(module.dtype).removeprefix("torch.")
        self.device = ",".join(sorted({str(weight.device) for weight in module.parameters()}))
        require_vocabulary(tokenizer, source)
        context, rows = getattr(config, "max_position_embeddings", None), len(module.get_input_embeddings().weight)
        self._encoder = Encoder(tokenizer, bos, context, rows)
        self.bos = self._encoder.bos
        self._engines: dict[str, Engine] = {}
        self._memory = Memory()  # shared, like the engines, with the copies that `with_engine` makes
        self._plausible_answers: set[tuple[int, ...]] = set()  # seen to be so after some prompt

    @property
    def heads(self) -> list[Head]:
        return [Head(layer, head) for layer in range(self.n_layers) for head in range(self.n_heads)]

    @property
    def layers(self) -> list[ResidPost]:
        """Every block's output."""
        return [ResidPost(layer) for layer in range(self.n_layers)]

    def with_engine(self, engine: str) -> "Model":
        """The same weights under another engine."""
        other = copy.copy(self)
        other.engine = require_engine(engine)
        return other

    @contextmanager
    def reusing_passes(self) -> Iterator[None]:
        """Within this block, experiments share their latest unpatched passes, and do not run them again.

        It is for many experiments on the same few pairs. Change neither weights nor hooks inside it.
        """
        is_outermost = not self._memory.limit
        self._memory.limit = _REUSED_TOKENS
        try:
            yield
        finally:
            if is_outermost:
                self._memory.forget()

    def __repr__(self) -> str:
        return f"<Model {self.source}, {self.dtype} on {self.device}, {self.engine} engine>"

    def _items(self, pairs: Pair | Iterable[Pair]) -> list[Item]:
        return [Item(name, pair, self._encoder) for name, pair in by_item(pairs).items()]

    def _require_site(self, site: Site) -> None:
        ranges = [(site.layer, self.n_layers), (site.head if isinstance(site, OfHead) else 0, self.n_heads)]
        if not all(isinstance(index, Integral) and 0 <= index < count for index, count in ranges):
            raise CircuitError(
                f"{site.name} is out of range: {self.source} has layers 0-{self.n_layers - 1} and heads "
                f"0-{self.n_heads - 1}. Choose a site within them."
            )

    @contextmanager
    def _running(self) -> Iterator[Engine]:
        with measuring(self.module), self._enough_memory():
            if self.engine not in self._engines:
                opening = (self._encoder.encode(_SELF_CHECK_TEXT).tokens * 8)[:8]
                self._engines[self.engine] = (
                    checked_fast_engine(self.module, self.source, opening)
                    if self.engine == "fast"
                    else LensEngine(self.module)
                )
            try:
                yield self._engines[self.engine]
            except UnsupportedLayout as cause:
                raise CircuitError(
                    f'{self.source}: the fast engine cannot do this, since {cause}. Try engine="transformer_lens".'
                ) from cause

    @contextmanager
    def _enough_memory(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            raise CircuitError(
                f"{self.source}: {self.device} has too little memory left for even one prompt at a time. "
                "Stop what else uses the GPU, give the model larger or more GPUs, or shorten the prompts."
            ) from error

    def _logit_diffs(self, states: Tensor, item: Item) -> list[float]:
        answers, foils = item.answer_tokens
        # Row by row, so that equal states give equal bits wherever they stand in the batch.
        logits = [logits_of(self.module, state, answers + foils) for state in states]
        return [
            float(require_finite(row[: len(answers)].mean() - row[len(answers) :].mean(), self.source))
            for row in logits
        ]
