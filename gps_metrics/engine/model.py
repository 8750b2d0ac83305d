"""A language model, ready for experiments."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import MappingProxyType
from typing import Any

from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, by_item
from gps_metrics.data.sites import Direction, Head, MlpOut, ResidPost, Site
from gps_metrics.engine.anatomy.architecture import blocks_of
from gps_metrics.engine.anatomy.layout import OutOfRange
from gps_metrics.engine.executors.edges.wiring import Wiring
from gps_metrics.engine.executors.self_check import SAMPLE_TOKENS
from gps_metrics.engine.numerics.unembedding import logits_of, require_finite
from gps_metrics.engine.request import Needs, PromptGroup, Unsupported
from gps_metrics.engine.runner import ENGINES, Result, Runner, Work
from gps_metrics.engine.text.items import Item
from gps_metrics.engine.text.tokens import Encoder, require_vocabulary

# Three batches of a dozen few-shot pairs: in bfloat16, 0.6 GB for a 1.7B model and 2.6 for 27b.
_REUSED_TOKENS = 1600


def require_engine(name: str) -> str:
    """`name`, if it is an engine's."""
    if name not in ENGINES:
        raise CircuitError(f'There is no engine "{name}". Use one of: {", ".join(ENGINES)}.')
    return name


class Model:
    """Made by `load_model`. `module` and `tokenizer` are the transformers objects.

    Its methods from `encode` on serve the experiments.
    """

    def __init__(
        self,
        module: Any,
        tokenizer: Any,
        *,
        source: str,
        revision: str | None,
        bos: bool | None,
        engine: str,
    ) -> None:
        self.module, self.tokenizer = module, tokenizer
        self.source, self.revision = source, revision
        self.base: str | None = None  # what a LoRA adapter was merged into
        self.engine = require_engine(engine)
        self.dtype = str(module.dtype).removeprefix("torch.")
        self.device = ",".join(sorted({str(weight.device) for weight in module.parameters()}))
        require_vocabulary(tokenizer, source)
        context = getattr(module.config.get_text_config(), "max_position_embeddings", None)
        self._encoder = Encoder(tokenizer, bos, context, len(module.get_input_embeddings().weight))
        self.bos = self._encoder.bos
        # Shared with the copies that `with_engine` makes.
        self._runner = Runner(module, source, self.device, self._encoder.sample(SAMPLE_TOKENS))
        with self._runner.refusing():
            self._heads_by_layer = [block.n_heads for block in blocks_of(module)]
        self.n_layers = len(self._heads_by_layer)
        self.n_heads = max(self._heads_by_layer)

    @property
    def heads(self) -> list[Head]:
        """Every head. Layers of linear attention, convolution or Mamba have none."""
        counts = enumerate(self._heads_by_layer)
        return [Head(layer, head) for layer, n_heads in counts for head in range(n_heads)]

    @property
    def mlps(self) -> list[MlpOut]:
        """Every MLP's output."""
        return [MlpOut(place.layer) for place in self._runner.executors.layout.places_of(MlpOut)]

    @property
    def layers(self) -> list[ResidPost]:
        """Every block's output."""
        return [ResidPost(layer) for layer in range(self.n_layers)]

    @property
    def executors(self) -> Mapping[str, str | None]:
        """Which of "packed", "general" and "reference" have run these weights; it stays up to date.

        Where "general" stood in for "packed", its value is the reason.
        """
        return MappingProxyType(self._runner.ran)

    def with_engine(self, engine: str) -> "Model":
        """The same weights under another engine: "fast", "general" or "transformer_lens"."""
        other = copy.copy(self)
        other.engine = require_engine(engine)
        return other

    @contextmanager
    def reusing_passes(self) -> Iterator[None]:
        """Within this block, experiments share their latest unpatched passes.

        It is for many experiments on the same few pairs. Change neither weights nor hooks in it.
        """
        memory = self._runner.memory
        is_outermost = not memory.tokens_to_keep
        memory.tokens_to_keep = _REUSED_TOKENS
        try:
            yield
        finally:
            if is_outermost:
                memory.forget()

    def __repr__(self) -> str:
        return f"<Model {self.source}, {self.dtype} on {self.device}, {self.engine} engine>"

    def encode(self, pairs: Pair | Iterable[Pair]) -> list[Item]:
        """The pairs as this model reads them: their tokens, answers and positions."""
        return [Item(name, pair, self._encoder) for name, pair in by_item(pairs).items()]

    def require_site(self, site: Site) -> None:
        """Raise a `CircuitError` with the cause, unless the model has this site."""
        try:
            self._runner.executors.layout.tap(site)
        except OutOfRange as cause:
            fact = f"{site.name} is out of range for {self.source}: {cause}"
            raise CircuitError(f"{fact}. Choose a site within them.") from None
        except Unsupported as cause:
            fact = f"{self.source} has no {site.name}, since {cause}"
            raise CircuitError(f"{fact}. Choose among model.heads and model.layers.") from None
        if isinstance(site, Direction):
            with self._runner.refusing():
                width = self._runner.executors.width_of(site.host)
            if len(site.vectors[0]) != width:
                raise CircuitError(
                    f"{site.name} has {len(site.vectors[0])} numbers, and {site.host} has {width}"
                    f" in {self.source}. Give a vector of that length, or a matrix with such rows."
                )

    def part_of(self, site: Site, whole: Tensor) -> Tensor:
        """The site's values, given rows of the `Whole` around it."""
        return self._runner.executors.layout.tap(site).read(whole, slice(None))

    def wired(self, gradients: bool = False) -> AbstractContextManager[Wiring]:
        """The model as a graph whose edges can be ablated, for use in a `with` statement."""
        return self._runner.wired(gradients)

    @property
    def word_starts(self) -> frozenset[int]:
        """The tokens that start with a space."""
        return self._encoder.word_starts

    def run(self, groups: Sequence[PromptGroup], needs: Needs, work: Work[Result]) -> list[Result]:
        """Run groups of prompts in batches, and collect one result for each group.

        `work(runs, indices)` makes its requests of `runs`, and yields the results of the groups
        with those indices. After running out of memory, or on another executor, it is called again
        for the groups that it has not yielded yet.
        """
        return self._runner.run(self.engine, groups, needs, work)

    def logits(self, states: Tensor, tokens: list[int] | None = None) -> Tensor:
        """The float32 logits of `tokens`, or of the whole vocabulary, for each final state."""
        return require_finite(logits_of(self._runner.executors.probe, states, tokens), self.source)
