"""What experiments use of a model: its encoder, its sites, its runs and its logits."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any, cast

from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Pair, by_item
from gps_metrics.data.results.blame import WeightPart, parts_in_words
from gps_metrics.data.results.sample import digest
from gps_metrics.data.sites import (
    Head,
    InHead,
    InSite,
    Pattern,
    Position,
    Site,
    as_sites,
    require_position,
)
from gps_metrics.engine.anatomy.architecture import blocks_of
from gps_metrics.engine.anatomy.layout import Layout, OutOfRange
from gps_metrics.engine.anatomy.stored_weights import require_in_memory
from gps_metrics.engine.anatomy.temporary import Temporary, in_one_thread
from gps_metrics.engine.executors.checked import EDGES
from gps_metrics.engine.executors.edges.executor import EdgeExecutor
from gps_metrics.engine.executors.edges.graph import EdgeGraph
from gps_metrics.engine.executors.passes import plain_logits
from gps_metrics.engine.executors.self_check import SAMPLE_TOKENS
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.model_edits import ModelEdit, require_features_in_a_row
from gps_metrics.engine.numerics.settings import eager_attention, measuring
from gps_metrics.engine.numerics.unembedding import logits_of, require_finite
from gps_metrics.engine.request import Needs, Prompt, PromptGroup, Unsupported, longest_in
from gps_metrics.engine.runner import ENGINES, WEIGHTS, Result, Runner, Work
from gps_metrics.engine.site_checks import require_fit
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.tokens import Encoder, require_vocabulary
from gps_metrics.engine.weights.hybrids import hybrid_of
from gps_metrics.engine.weights.parts import Selection
from gps_metrics.engine.weights.random_weights import random_copy

# Three batches of a dozen few-shot pairs: in bfloat16, 0.6 GB for a 1.7B model and 2.6 for 27b.
_REUSED_TOKENS = 1600


def require_engine(name: str) -> str:
    """`name`, if it is an engine's."""
    if name not in ENGINES:
        raise CircuitError(f'There is no engine "{name}". Use one of: {", ".join(ENGINES)}.')
    return name


class Backend:
    """What stands behind a `Model`. Its copies share the weights and the `runner`."""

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
        context = getattr(module.config.get_text_config(), "max_position_embeddings", None)
        self.encoder = Encoder(tokenizer, bos, context, len(module.get_input_embeddings().weight))
        self.edits: tuple[ModelEdit, ...] = ()
        self._sources: tuple[Position, ...] = ()
        # For each change of its weights: what it was in words, and a digest of the details.
        self._other_weights: tuple[tuple[str, str], ...] = ()
        self.runner = Runner(module, source, self.device, self.encoder.sample(SAMPLE_TOKENS))
        with self.runner.refusing():
            self.heads_by_layer = [block.n_heads for block in blocks_of(module)]
        self.n_layers, self.n_heads = len(self.heads_by_layer), max(self.heads_by_layer)

    # Copies

    def with_engine(self, engine: str) -> "Backend":
        """See `Model.with_engine`."""
        return self._copy(engine=require_engine(engine))

    def with_edits(self, edits: Mapping[Site | str, Any]) -> "Backend":
        """See `Model.with_edits`."""
        sites, added = as_sites(list(edits)), []
        require_features_in_a_row(sites)
        for site, given in zip(sites, edits.values(), strict=True):
            self.require_editable(site)
            if site.source is not None or isinstance(site.host, InHead):
                kind = "is inside a head" if site.source is None else "is a flow"
                raise CircuitError(f"{site} {kind}, which only an experiment can edit. Use ablate.")
            added.append(ModelEdit.checked(site, given, self.sample_of(site), call=len(self.edits)))
        return self._copy(edits=(*self.edits, *added))

    @in_one_thread
    def with_weights(self, other: "Backend", parts: Sequence[WeightPart]) -> "Backend":
        """See `Model.with_weights`."""
        selection = self.weights_of(parts)
        with self.runner.refusing(WEIGHTS):
            hybrid = hybrid_of(self.module, other.module, selection)
        return self._with_module(hybrid, f"{parts_in_words(parts)} from {other.source}", parts)

    @in_one_thread
    def with_random_weights(self, seed: int) -> "Backend":
        """See `Model.with_random_weights`."""
        module = random_copy(self.module, self.source, seed)
        return self._with_module(module, "random weights", seed)

    def after_document_start(self) -> "Backend":
        """One that puts a token before each prompt."""
        return self._copy(encoder=self.encoder.after_document_start())

    def marking(self, sources: tuple[Position, ...]) -> "Backend":
        """One that can run flows from those positions, whose tokens it marks in each prompt."""
        return self._copy(_sources=sources)

    def _with_module(self, module: Any, in_words: str, details: object) -> "Backend":
        changes = (*self._other_weights, (in_words, digest(details)))
        other = self._copy(module=module, _other_weights=changes)
        other.runner = self.runner.for_module(module, other.label)
        return other

    def _copy(self, **changed: Any) -> "Backend":
        other = copy.copy(self)
        vars(other).update(changed)
        return other

    # How it differs from its checkpoint

    @property
    def label(self) -> str:
        """How messages name it."""
        changes = [in_words for in_words, _ in self._other_weights]
        if self.edits:
            changes.append(f"edited at {', '.join(str(edit.site) for edit in self.edits)}")
        return f"{self.source} ({'; '.join(changes)})" if changes else self.source

    @property
    def edit_signatures(self) -> list[str]:
        """What a run's record says of its edits."""
        return [edit.signature for edit in self.edits]

    @property
    def weight_signatures(self) -> list[str]:
        """The same, of the weights that it has from other versions."""
        return list(map("#".join, self._other_weights))

    # Text

    def encode(self, pairs: Pair | Iterable[Pair], any_length: bool = False) -> list[EncodedPair]:
        """The pairs as this model reads them: their tokens, answers and positions.

        A prompt that is longer than its context is an error, unless it may have `any_length`.
        """
        named = by_item(pairs).items()
        return [
            EncodedPair(name, pair, self.encoder, self.edits, any_length, self._sources)
            for name, pair in named
        ]

    @property
    def document_start(self) -> str | None:
        """The token that `after_document_start` has put before its prompts, if it has."""
        return self.encoder.bos_text if self.encoder.is_bos_for_measure else None

    @property
    def ends(self) -> list[int]:
        """The tokens that end a text or a turn, by its tokenizer, checkpoint or chat template."""
        named = getattr(getattr(self.module, "generation_config", None), "eos_token_id", None)
        listed = [*(named if isinstance(named, list) else [named]), self.tokenizer.eos_token_id]
        every = dict.fromkeys([*listed, *self.encoder.ends_of_turns])
        return [token for token in every if token is not None and token < self.encoder.vocabulary]

    def text_of(self, tokens: Sequence[int]) -> str:
        """What those tokens spell after other text."""
        return self.encoder.continuing(tokens)

    # Sites

    @property
    def layout(self) -> Layout:
        """Where each site is in the module."""
        return self.runner.executors.layout

    @in_one_thread
    def weights_of(self, parts: Sequence[WeightPart]) -> Selection:
        """Which of its weights those parts have."""
        self.runner.drop_outdated_executors()
        for part in parts:
            if isinstance(part, Site):
                self.require_site(part)
        with Temporary(), self.runner.refusing(WEIGHTS):
            return self.runner.executors.weight_parts.selection(parts)

    @in_one_thread
    def heads_sharing(self, layer: int) -> list[list[Head]]:
        """That layer's heads, in lists that share keys and values; none if they have no weights."""
        with Temporary(), suppress(Unsupported):
            return self.runner.executors.weight_parts.heads_sharing(layer)
        return []

    def require_site(self, site: Site) -> None:
        """Raise a `CircuitError` with the cause, unless the model has this site."""
        try:
            self.layout.address(site)
            if isinstance(site, InSite):
                require_fit(site, self.sample_of(site.host), self.layout, self.encoder, self.source)
        except OutOfRange as cause:
            fact = f"{site.name} is out of range for {self.source}: {cause}"
            raise CircuitError(f"{fact}. Choose a site within them.") from None
        except Unsupported as cause:
            fact = f"{self.source} has no {site.name}, since {cause}"
            raise CircuitError(f"{fact}. Choose among model.heads and model.layers.") from None

    def require_editable(self, site: Site) -> None:
        """`require_site`, for one that is to be read or changed as an experiment's own."""
        require_position(site.position)
        self.require_site(site)
        if isinstance(site, InSite):
            self.require_same_at_every_index(site.host, "a direction")
        # It has queries and keys before their rotation, and one key for the heads that share it.
        if isinstance(site.host, InHead) and self.engine == "transformer_lens":
            raise CircuitError(
                f"{site.name} is inside a head, which the transformer_lens engine does not read or"
                " edit as the others do. Use the fast or the general engine."
            )

    @in_one_thread
    def tie_to_index(self, site: Site) -> str | None:
        """Why the site's activations would mean something else at another token index, if so."""
        with Temporary(), self.runner.refusing():
            return self.runner.executors.tie_to_index(site)

    def require_same_at_every_index(self, site: Site, given: str) -> None:
        """Raise unless what is `given`, such as "a tensor", would mean the same at any token."""
        if cause := self.tie_to_index(site):
            raise CircuitError(
                f"{site.name} of {self.source} {cause}, so {given} would mean something else at"
                " each token. Take its values from prompts, or use the head's Value or output."
            )

    def require_one_width(self, site: Site) -> None:
        """Raise if how many numbers the site has depends on the prompts."""
        if isinstance(site.host, Pattern):
            raise CircuitError(
                f"{site.name} is as wide as its prompt is long, so it takes only zero and this"
                ' model\'s values in other prompts. Use patch, or to="zero", "mean" or "resample".'
            )

    @in_one_thread
    def sample_of(self, site: Site) -> Tensor:
        """The site's activations in some short prompt, as [token, feature]."""
        self.require_one_width(site)
        with Temporary(), self.runner.refusing():
            return self.runner.executors.sample_of(site)

    def part_of(self, site: Site, whole: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """The site's values in those `rows` of the `Whole` around it."""
        if site.joint:
            return whole[rows, site.columns]
        return self.layout.address(site).read(whole, rows)

    def siblings_in(self, site: Site, whole: Tensor) -> Tensor:
        """`part_of`, for all the site's `siblings` at once: [token, sibling, feature]."""
        own = self.part_of(site, whole)
        return whole.unflatten(1, (-1, own.shape[1])) if site.part_of else own[:, None]

    @property
    @in_one_thread
    def graph(self) -> EdgeGraph:
        """All its edges. It raises a `CircuitError` unless they can be ablated exactly."""
        self.runner.drop_outdated_executors()
        with Temporary(), self.runner.refusing(EDGES):
            return cast(EdgeExecutor, self.runner.executors.checked(EDGES, [])).graph

    # Running

    def run(self, groups: Sequence[PromptGroup], needs: Needs, work: Work[Result]) -> list[Result]:
        """Run groups of prompts in batches, and collect one result for each group.

        `work(runs, indices)` makes its requests of `runs`, and yields the results of the groups
        with those indices. After running out of memory, or on another executor, it is called again
        for the groups that it has not yielded yet.
        """
        for site in needs.sites:
            if site.source is not None and site.source not in self._sources:
                raise CircuitError(
                    "This experiment takes no flows. Use patch, ablate, attribute, path_patch or"
                    " activations, or give it a head."
                )
        sites = [*needs.sites, *(edit.site for edit in self.edits)]
        needs = replace(needs, sites=sites, n_keys=max(needs.n_keys, longest_in(groups)))
        return self.runner.run(self.engine, groups, needs, work)

    def reusing_passes(self) -> AbstractContextManager[None]:
        """See `Model.reusing_passes`."""
        return self.runner.keeping_passes(_REUSED_TOKENS)

    def one_experiment(self) -> AbstractContextManager[None]:
        """`reusing_passes`, for the steps of an experiment that runs many times.

        Its weights are not read again before each, and its edits' passes are reused too.
        """
        return self.runner.one_experiment()

    @in_one_thread
    def logits(
        self, states: Tensor, tokens: list[int] | None = None, *, on_device: bool = False
    ) -> Tensor:
        """The float32 logits of `tokens`, or of the whole vocabulary, for each final state.

        With `on_device` they are neither copied to the CPU nor checked, so nothing waits for a GPU.
        The caller then passes what it makes of them to `require_finite`.
        """
        logits = logits_of(self.runner.executors.probe, states, tokens, on_device)
        return logits if on_device else require_finite(logits, self.source)

    @in_one_thread
    def plain_logits(self, prompt: Prompt, n_last: int) -> Tensor:
        """[token, vocabulary] at the last tokens, from the module's own pass and no executor."""
        edits = TokenEdits(self.layout, prompt).before({})
        with Temporary(), measuring(self.module), eager_attention(self.module):
            return require_finite(plain_logits(self.module, prompt, n_last, edits), self.source)
