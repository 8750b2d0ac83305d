"""A language model, ready for experiments."""

import copy
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import MappingProxyType
from typing import Any, cast

from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.features import Feature
from gps_metrics.data.inputs.pairs import Pair, by_item
from gps_metrics.data.results.blame import WeightPart, as_weight_parts, parts_in_words
from gps_metrics.data.results.intervals import SEED
from gps_metrics.data.results.matching import digest
from gps_metrics.data.sites import (
    Head,
    HeadInput,
    InSite,
    MlpOut,
    ResidPost,
    Site,
    as_sites,
    require_position,
)
from gps_metrics.engine.anatomy.architecture import blocks_of
from gps_metrics.engine.anatomy.layout import OutOfRange
from gps_metrics.engine.anatomy.stored_weights import require_in_memory
from gps_metrics.engine.anatomy.temporary import Temporary, in_one_thread
from gps_metrics.engine.executors.checked import EDGES
from gps_metrics.engine.executors.edges.executor import EdgeExecutor
from gps_metrics.engine.executors.edges.graph import Graph
from gps_metrics.engine.executors.plain import plain_logits
from gps_metrics.engine.executors.self_check import SAMPLE_TOKENS
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.model_edits import ModelEdit, require_features_in_a_row
from gps_metrics.engine.numerics.settings import eager_attention, measuring
from gps_metrics.engine.numerics.unembedding import logits_of, require_finite
from gps_metrics.engine.request import Needs, Prompt, PromptGroup, Unsupported
from gps_metrics.engine.runner import ENGINES, WEIGHTS, Result, Runner, Work
from gps_metrics.engine.site_checks import require_fit
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.tokens import Encoder, require_vocabulary
from gps_metrics.engine.weights.hybrids import hybrid_of
from gps_metrics.engine.weights.parts import Selection
from gps_metrics.engine.weights.random_weights import random_copy
from gps_metrics.engine.weights.versions import require_two_versions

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

    @in_one_thread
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
        require_in_memory(module, source)
        self.module, self.tokenizer = module, tokenizer
        self.source, self.revision = source, revision
        self.base: str | None = None  # what a LoRA adapter was merged into
        self.engine = require_engine(engine)
        self.dtype = str(module.dtype).removeprefix("torch.")
        self.device = ",".join(sorted({str(weight.device) for weight in module.parameters()}))
        require_vocabulary(tokenizer, source)
        # The most tokens that it reads at once, if its config says.
        self.context: int | None = getattr(
            module.config.get_text_config(), "max_position_embeddings", None
        )
        self._encoder = Encoder(
            tokenizer, bos, self.context, len(module.get_input_embeddings().weight)
        )
        self.bos = self._encoder.bos
        self._edits: tuple[ModelEdit, ...] = ()
        # For each change of its weights: what it was in words, and a digest of the details.
        self._other_weights: tuple[tuple[str, str], ...] = ()
        # Shared with the copies that `with_engine` and `with_edits` make.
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
        """Which of "packed", "general", "piecewise", "edges", "reference" and "generation" ran it.

        Where one took a slower way than usual, its value is the reason.
        """
        return MappingProxyType(self._runner.ran)

    def with_engine(self, engine: str) -> "Model":
        """The same weights under another `engine`: "fast", "general" or "transformer_lens"."""
        other = copy.copy(self)
        other.engine = require_engine(engine)
        return other

    def with_edits(self, edits: Mapping[Site | str, Any]) -> "Model":
        """The same weights, with some activations changed in every pass. Any experiment takes it.

        This model stays as it is, and so does `module`, which makes no edits when it is called.
        Edits are made in their order, after any that this model has, and before an experiment's.
        Features of one SAE that one call edits are set together.

        Args:
            edits: for each site, what goes there. That is a vector to put in, "zero", `Noise` to
                add, or a function from the site's activations to new ones. A function gets a
                float32 tensor of token by feature on the CPU, and must act on each token alone. A
                site is edited at its position, or without one at every token but a BOS, an
                answer's too.
        """
        if not isinstance(edits, Mapping):
            raise CircuitError(
                f"{edits!r:.60} is not a dict of edits. Pass one such as "
                "{ResidPost(6): lambda x: x + vector}."
            )
        sites, other = as_sites(list(edits)), copy.copy(self)
        require_features_in_a_row(sites)
        for site, given in zip(sites, edits.values(), strict=True):
            self.require_editable(site)
            edit = ModelEdit.checked(site, given, self.sample_of(site), call=len(self._edits))
            other._edits += (edit,)
        return other

    @in_one_thread
    def with_weights(
        self, other: "Model | str | Path", parts: WeightPart | Iterable[WeightPart]
    ) -> "Model":
        """This model, with some parts' weights from another version. Any experiment takes it.

        It has a `module` of its own, which shares all other weights. Neither version changes.

        Args:
            other: a model of the same shape and vocabulary; or its id or folder, from which only
                what is needed is read. What a GPU has no room for comes to it a matrix at a time.
            parts: `ResidPost(n)` is a whole layer, and `AttnOut(n)` and `MlpOut(n)` its attention
                and its MLP, with their norms. `Embed()` is the embeddings, and "output" the final
                norm and the unembedding. A `Head` is its queries, keys, values and its share of
                the output projection; keys and values that it shares come only with all the heads
                that share them.
        """
        parts = as_weight_parts(parts)
        selection, other = self.weights_of(parts), self.other_version(other)
        with self._runner.refusing(WEIGHTS):
            hybrid = hybrid_of(self.module, other.module, selection)
        return self._with_module(hybrid, f"{parts_in_words(parts)} from {other.source}", parts)

    @in_one_thread
    def with_random_weights(self, seed: int = SEED) -> "Model":
        """This architecture with the weights that its training would start from, as a control.

        They take as much memory again. The same `seed` gives the same ones on any device, and edits
        stay.
        """
        seed = operator.index(seed)
        return self._with_module(
            random_copy(self.module, self.source, seed), "random weights", seed
        )

    def _with_module(self, module: Any, in_words: str, details: object) -> "Model":
        other = copy.copy(self)
        other.module = module
        other._other_weights += ((in_words, digest(details)),)
        other._runner = self._runner.for_module(module, other.label)
        return other

    @contextmanager
    def reusing_passes(self) -> Iterator[None]:
        """Within this block, experiments share their latest unpatched passes.

        It is for many experiments on the same few pairs. If a weight changes, they are run anew,
        and with edits or hooks of yours they always are.
        """
        with self._runner.keeping_passes(_REUSED_TOKENS):
            yield

    def __repr__(self) -> str:
        return f"<Model {self.label}, {self.dtype} on {self.device}, {self.engine} engine>"

    def encode(self, pairs: Pair | Iterable[Pair], any_length: bool = False) -> list[EncodedPair]:
        """The pairs as this model reads them: their tokens, answers and positions.

        A prompt that is longer than its context is an error, unless it may have `any_length`.
        """
        named = by_item(pairs).items()
        return [
            EncodedPair(name, pair, self._encoder, self._edits, any_length) for name, pair in named
        ]

    def after_document_start(self) -> "Model":
        """This model with a token before each prompt, for a measure that needs one.

        It is this very model if prompts get a BOS already, or if the user said `bos=False`.
        """
        if self.bos or self._encoder.is_bos_chosen:
            return self
        other = copy.copy(self)
        other._encoder, other.bos = self._encoder.after_document_start(), True
        return other

    @property
    def document_start(self) -> str | None:
        """The token that `after_document_start` has put before its prompts, if it has."""
        return self._encoder.bos_text if self._encoder.is_bos_for_measure else None

    @property
    def edit_signatures(self) -> list[str]:
        """What a run's record says of its edits."""
        return [edit.signature for edit in self._edits]

    @property
    def weight_signatures(self) -> list[str]:
        """The same, of the weights that it has from other versions."""
        return list(map("#".join, self._other_weights))

    @property
    def label(self) -> str:
        """How messages name it."""
        edited = ", ".join(str(edit.site) for edit in self._edits)
        changes = [words for words, _ in self._other_weights] + [f"edited at {edited}"] * bool(
            edited
        )
        return f"{self.source} ({'; '.join(changes)})" if changes else self.source

    @in_one_thread
    def other_version(self, other: "Model | str | Path") -> "Model":
        """The model, or the one of that name, if its weights can stand in for this one's."""
        if isinstance(other, str | Path):
            # Imported when asked for, so that imports run one way.
            other = import_module("gps_metrics.loading.other_version").from_disk(other)
        if not isinstance(other, Model):
            raise CircuitError(
                f"The other version is a {type(other).__name__}. Pass what load_model gives, or a"
                " model's id or folder."
            )
        require_two_versions(self, other)
        return other

    @in_one_thread
    def weights_of(self, parts: Sequence[WeightPart]) -> Selection:
        """Which of its weights those parts have."""
        self._runner.drop_outdated_executors()
        for part in parts:
            if isinstance(part, Site):
                self.require_site(part)
        with Temporary(), self._runner.refusing(WEIGHTS):
            return self._runner.executors.weight_parts.selection(parts)

    @in_one_thread
    def heads_sharing(self, layer: int) -> list[list[Head]]:
        """That layer's heads, in lists that share keys and values; none if they have no weights."""
        with Temporary(), suppress(Unsupported):
            return self._runner.executors.weight_parts.heads_sharing(layer)
        return []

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
        if isinstance(site, Feature) and not self._encoder.is_bos_chosen:
            site.sae.require_bos(self.bos, self.tokenizer.bos_token_id is not None, self.source)
        if isinstance(site, InSite):
            require_fit(site, self.sample_of(site.host), self.source)

    def require_editable(self, site: Site) -> None:
        """`require_site`, for one that is to be read or changed as an experiment's own."""
        require_position(site.position)
        self.require_site(site)
        if isinstance(site.host, HeadInput):
            raise CircuitError(
                f"{site.name} can only be the end of a path. Pass it to path_patch as to=."
            )

    @in_one_thread
    def sample_of(self, site: Site) -> Tensor:
        """The site's activations in some short prompt, as [token, feature]."""
        with Temporary(), self._runner.refusing():
            return self._runner.executors.sample_of(site)

    def part_of(self, site: Site, whole: Tensor) -> Tensor:
        """The site's values, given rows of the `Whole` around it."""
        if isinstance(site, Feature):
            return whole[:, site.columns]
        return self._runner.executors.layout.tap(site).read(whole, slice(None))

    @property
    @in_one_thread
    def graph(self) -> Graph:
        """All its edges. It raises a `CircuitError` unless they can be ablated exactly."""
        self._runner.drop_outdated_executors()
        with Temporary(), self._runner.refusing(EDGES):
            return cast(EdgeExecutor, self._runner.executors.checked(EDGES, [])).graph

    @property
    def word_starts(self) -> frozenset[int]:
        """The tokens that start with a space."""
        return self._encoder.word_starts

    @property
    def word_enders(self) -> frozenset[int]:
        """The tokens that start with white space or punctuation."""
        return self._encoder.word_enders

    @property
    def markers(self) -> frozenset[int]:
        """The tokens that mark a turn, a thought or the end of a text."""
        return self._encoder.markers

    @property
    def ends(self) -> list[int]:
        """The tokens that end a text or a turn, by its tokenizer, checkpoint or chat template."""
        named = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        listed = [*(named if isinstance(named, list) else [named]), self.tokenizer.eos_token_id]
        every = dict.fromkeys([*listed, *self._encoder.ends_of_turns])
        return [token for token in every if token is not None and token < self._encoder.vocabulary]

    def text_of(self, tokens: Sequence[int]) -> str:
        """What those tokens spell after other text."""
        return self._encoder.continuing(tokens)

    def run(self, groups: Sequence[PromptGroup], needs: Needs, work: Work[Result]) -> list[Result]:
        """Run groups of prompts in batches, and collect one result for each group.

        `work(runs, indices)` makes its requests of `runs`, and yields the results of the groups
        with those indices. After running out of memory, or on another executor, it is called again
        for the groups that it has not yielded yet.
        """
        needs = replace(needs, sites=[*needs.sites, *(edit.site for edit in self._edits)])
        return self._runner.run(self.engine, groups, needs, work)

    def one_experiment(self, n_tokens: int = _REUSED_TOKENS) -> AbstractContextManager[None]:
        """`reusing_passes` of so many tokens, for the steps of an experiment that runs many times.

        Its weights are not read again before each, and its edits' passes are reused too.
        """
        return self._runner.one_experiment(n_tokens)

    @in_one_thread
    def logits(
        self, states: Tensor, tokens: list[int] | None = None, *, on_device: bool = False
    ) -> Tensor:
        """The float32 logits of `tokens`, or of the whole vocabulary, for each final state.

        With `on_device` they are neither copied to the CPU nor checked, so nothing waits for a GPU.
        The caller then passes what it makes of them to `require_finite`.
        """
        logits = logits_of(self._runner.executors.probe, states, tokens, on_device)
        return logits if on_device else require_finite(logits, self.source)

    @in_one_thread
    def plain_logits(self, prompt: Prompt, n_last: int) -> Tensor:
        """[token, vocabulary] at the last tokens, from the module's own pass and no executor."""
        edits = TokenEdits(self._runner.executors.layout, prompt).before({})
        with Temporary(), measuring(self.module), eager_attention(self.module):
            return require_finite(plain_logits(self.module, prompt, n_last, edits), self.source)
