"""The `Model` that users hold, and `load_model`, which makes one."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import Any

import torch

from gps_metrics.data.errors import CircuitError, as_seed
from gps_metrics.data.results.blame import WeightPart, as_weight_parts
from gps_metrics.data.results.intervals import SEED
from gps_metrics.data.sites import Head, MlpOut, ResidPost, Site
from gps_metrics.engine.anatomy.temporary import in_one_thread
from gps_metrics.engine.backend import Backend, require_engine
from gps_metrics.engine.weights.versions import require_two_versions
from gps_metrics.loading.beside import load_beside
from gps_metrics.loading.load import from_checkpoint, from_module


class Model:
    """A language model, ready for experiments. `load_model` makes one.

    Attributes:
        module, tokenizer: the transformers objects.
        source, revision: what was loaded. `base` is the model that a LoRA adapter was merged into.
        label: its source with any edits and other weights, as messages name it.
        dtype, device, bos: how it runs, as in `load_model`.
        n_layers, n_heads: its depth, and the most heads in any layer.
        context: the most tokens that it reads at once, if its config says.
        backend: what experiments are built on. It may change in any release.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.module, self.tokenizer = backend.module, backend.tokenizer
        self.source, self.revision, self.base = backend.source, backend.revision, backend.base
        self.dtype, self.device = backend.dtype, backend.device
        self.label, self.bos = backend.label, backend.encoder.bos
        self.n_layers, self.n_heads = backend.n_layers, backend.n_heads
        self.context = backend.encoder.context

    @property
    def engine(self) -> str:
        """The name of its engine, which `with_engine` changes."""
        return self.backend.engine

    @property
    def heads(self) -> list[Head]:
        """Every head. Layers of linear attention, convolution or Mamba have none."""
        counts = enumerate(self.backend.heads_by_layer)
        return [Head(layer, head) for layer, n_heads in counts for head in range(n_heads)]

    @property
    def mlps(self) -> list[MlpOut]:
        """Every MLP's output."""
        return [MlpOut(place.layer) for place in self.backend.layout.places_of(MlpOut)]

    @property
    def layers(self) -> list[ResidPost]:
        """Every block's output."""
        return [ResidPost(layer) for layer in range(self.n_layers)]

    @property
    def executors(self) -> Mapping[str, str | None]:
        """Which of "packed", "general", "edges", "reference" and "generation" ran it.

        Where one took a slower way than usual, its value is the reason.
        """
        return MappingProxyType(self.backend.runner.ran)

    def with_engine(self, engine: str) -> "Model":
        """The same weights under another `engine`: "fast", "general" or "transformer_lens"."""
        return Model(self.backend.with_engine(engine))

    def with_edits(self, edits: Mapping[Site | str, Any]) -> "Model":
        """The same weights, with some activations changed in every pass. Any experiment takes it.

        This model stays as it is, and so does `module`, which makes no edits when it is called.
        Edits are made in their order, after any that this model has, and before an experiment's.
        Features of one SAE that one call edits are set together.

        In a circuit of edges, an edit of `AttnOut` or `ResidPost` is applied to the sum that each
        target reads. If a suite's loading hook returns an edited model, the report names the edits,
        and a baseline knows a function by what it makes of a few fixed inputs.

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
        return Model(self.backend.with_edits(edits))

    @in_one_thread
    def with_weights(
        self, other: "Model | str | Path", parts: WeightPart | Iterable[WeightPart]
    ) -> "Model":
        """This model, with some parts' weights from another version. Any experiment takes it.

        It has a `module` of its own, which shares all other weights. Neither version changes.

        Args:
            other: a model of the same shape and vocabulary; or its id or folder, from which only
                what is needed is read. What a GPU has no room for comes to it a matrix at a time.
                Weights in float16 or with an adapter are loaded whole, into the host's memory. A
                backward pass holds all the borrowed weights on the GPU.
            parts: `ResidPost(n)` is a whole layer, and `AttnOut(n)` and `MlpOut(n)` its attention
                and its MLP, with their norms. `Embed()` is the embeddings, and "output" the final
                norm and the unembedding. A `Head` is its queries, keys, values and its share of the
                output projection; keys and values that it shares come only with all the heads that
                share them. A norm that attention and the MLP both read, as in GPT-J, goes with
                attention. What else a layer has, such as a Mamba mixer, is in neither. Tied
                embeddings are taken only at the end that is named. The two share memory, so a
                change in place reaches both.
        """
        parts = as_weight_parts(parts)
        self.backend.weights_of(parts)  # a bad part is refused before anything is loaded
        return Model(self.backend.with_weights(other_version(self, other).backend, parts))

    def with_random_weights(self, seed: int = SEED) -> "Model":
        """This architecture with the weights that its training would start from, as a control.

        They take as much memory again. The same `seed` gives the same ones on any device, and edits
        stay.
        """
        return Model(self.backend.with_random_weights(as_seed(seed)))

    @contextmanager
    def reusing_passes(self) -> Iterator[None]:
        """Within this block, experiments share their latest unpatched passes.

        It is for many experiments on the same few pairs. If a weight changes, they are run anew,
        and with edits or hooks of yours they always are.

        It keeps up to 1,600 tokens of them, and reads the weights before each experiment.
        """
        with self.backend.reusing_passes():
            yield

    def __repr__(self) -> str:
        return f"<Model {self.label}, {self.dtype} on {self.device}, {self.engine} engine>"


def load_model(
    source: str | Path | torch.nn.Module,
    tokenizer: Any = None,
    *,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    engine: str = "fast",
    bos: bool | None = None,
) -> Model:
    """Make a causal language model ready for experiments.

    Args:
        source: a Hugging Face `id` or `id@revision`, a folder, a LoRA folder, or a loaded model. A
            loaded model is not checked for unused tensors. On a quantised base an adapter stays
            beside the weights.
        tokenizer: needed with a loaded model; by default the one beside the weights.
        dtype: "float32" or "bfloat16". The default is bfloat16 if the checkpoint is stored in it
            and either the hardware has it or the checkpoint is quantised. With an adapter the
            default is float32. In bfloat16 its merged weights are rounded up or down at random,
            with a fixed seed, which keeps the change on average.
        device: by default the best available. A model that fits no single GPU is spread over
            those allowed: "cuda" is all of them, and "cuda:0,cuda:1" those two. An accelerator is
            refused unless a tiny model gives there what it gives on the CPU.
        engine: "fast" packs its work where that is exact, and else runs as "general" does, with
            passes of the model itself. "transformer_lens" is the reference.
        bos: whether prompts get a BOS token; by default, if the tokenizer would add one.
    """
    require_engine(engine)
    if isinstance(source, torch.nn.Module):
        return Model(from_module(source, tokenizer, dtype, device, engine, bos))
    return Model(from_checkpoint(str(source), tokenizer, dtype, device, engine, bos))


@in_one_thread
def other_version(model: Model, other: Model | str | Path) -> Model:
    """The `other` model, or the one of that name, if its weights can stand in for the model's."""
    if isinstance(other, str | Path):
        # transformers then maps the files, and a weight is read only when it is used.
        other = Model(from_checkpoint(str(other), device="cpu", as_stored=True))
    if not isinstance(other, Model):
        raise CircuitError(
            f"The other version is a {type(other).__name__}. Pass what load_model gives, or a"
            " model's id or folder."
        )
    require_two_versions(model.backend, other.backend)
    return other


@in_one_thread
def loaded_beside(model: Model, source: str | Path) -> Model:
    """The model of that name, with its own config and tokenizer, to run as `model` does."""
    return Model(load_beside(model.backend, str(source)))


def after_document_start(model: Model) -> Model:
    """The model with a token before each prompt, for a measure that needs one.

    It is that very model if prompts get a BOS already, or if the user said `bos=False`.
    """
    if model.bos or model.backend.encoder.is_bos_chosen:
        return model
    return Model(model.backend.after_document_start())
