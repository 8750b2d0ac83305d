"""How the logits read each part of a model directly, with every norm's scale held as it is.

The residual stream is a sum, and a norm whose scale is known is linear. So a logit is a sum of dot
products: of each site's activation with its *reader*, which is the unembedding's row, taken back
through what lies between. No family is assumed to be built so. Each step is checked on the
activations themselves.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from gps_metrics.data.sites import (
    AttnOut,
    Embed,
    Head,
    InSite,
    MlpHidden,
    MlpOut,
    Neuron,
    RawAttnOut,
    RawMlpOut,
    ResidPost,
    Site,
)
from gps_metrics.engine.anatomy.architecture import final_norm, is_norm
from gps_metrics.engine.anatomy.stored_weights import require_unquantised
from gps_metrics.engine.anatomy.temporary import in_one_thread
from gps_metrics.engine.backend import Backend
from gps_metrics.engine.executors.edges.head_columns import weight_of
from gps_metrics.engine.executors.token_edits import TokenEdits
from gps_metrics.engine.numerics.cpu_products import float32_linear
from gps_metrics.engine.numerics.unembedding import require_finite, unembedding_rows
from gps_metrics.engine.request import FINAL_STATE, Transform, Unsupported, Whole
from gps_metrics.engine.runner import DIRECT

# Activations by `Whole`, and the final state: [item, feature], in float32 on the CPU.
Seen = Mapping[Site, Tensor]
# What rounding may do to an activation, as a share of its length.
_ROUNDING = {"float32": 1e-3, "bfloat16": 0.03}
# And to a sum of logits. A few features can make up most of the length, so both are checked.
_ROUNDING_OF_LOGITS = {"float32": 2e-3, "bfloat16": 0.3}
# And to an edit's slope, which is taken in float32.
_OF_SLOPE = 1e-5
_LARGE = 1024.0


@dataclass
class Decomposition:
    """Of a difference of logits. Each tensor has a value for each item."""

    by_site: list[Tensor]
    total: Tensor
    biases: Tensor
    rest: Tensor


class DirectPaths:
    """For those `sites`. `needed` are the activations that `decompose` takes."""

    @in_one_thread
    def __init__(self, backend: Backend, sites: Sequence[Site], edited: Sequence[Site]) -> None:
        self._backend, self._sites, self._runner = backend, sites, backend.runner
        layout, self._probe = self._runner.executors.layout, self._runner.executors.probe
        self._layout, self.logit_cap = layout, self._probe.logit_cap
        self._edited_layers = {site.layer for site in edited if isinstance(site.host, ResidPost)}
        self._with_heads = {place.layer for place in layout.places_of(Head)}
        self._with_mlps = {place.layer for place in layout.places_of(MlpOut)}
        of_stream = [Whole(0, Embed), *(Whole(n, ResidPost) for n in range(backend.n_layers))]
        of_stream += [Whole(layer, AttnOut) for layer in self._with_heads]
        of_stream += [Whole(layer, MlpOut) for layer in self._with_mlps]
        of_heads = [Whole(layer, Head) for layer in self._with_heads]
        self.needed = list(dict.fromkeys([*of_stream, *of_heads, *map(_whole_of, sites)]))
        with self._runner.refusing(DIRECT):
            require_unquantised(backend.module)
            if not self._with_heads:
                raise Unsupported("it has no layer of heads, which would show that layers add up")
            self._final_norm = _FrozenNorm(final_norm(backend.module), "its final state", backend)
            if self._edited_layers:  # an edit excuses its layer, so the family is tried without
                unedited = self._runner.read_sample(backend.engine, of_stream)
                on_host = {site: each.float().cpu() for site, each in unedited.items()}
                for layer in range(backend.n_layers):
                    self._sum_of_parts(on_host, layer)

    @in_one_thread
    def decompose(
        self, seen: Seen, weights: Sequence[Mapping[int, float]], tokens: Sequence[int]
    ) -> Decomposition:
        """For each item, of the sum of some tokens' logits, each times its weight.

        `tokens` are the items' last ones, which carry the model's edits.
        """
        for activations in seen.values():
            require_finite(activations, self._backend.source)
        with self._runner.refusing(DIRECT):
            layers = range(self._backend.n_layers)
            sums = [self._sum_of_parts(seen, n, n in self._edited_layers) for n in layers]
            of_state, biases = self._unembedded(weights)
            total = _dot(of_state, seen[FINAL_STATE]) + biases
            stream = seen[Whole(self._backend.n_layers - 1, ResidPost)]
            of_stream = self._final_norm.reader(of_state, stream, seen[FINAL_STATE])
            biases = biases + _dot(of_state, self._final_norm.bias)
            readers, rest = self._back_through_layers(of_stream, seen, sums, tokens)
            for whole in (each for each in self.needed if each.kind in (Head, Neuron, MlpHidden)):
                readers[whole], of_biases = self._through_projection(whole, seen, readers[whole])
                biases = biases + of_biases * (whole.kind is Head)  # an MLP's are in its output
            for whole in (each for each in self.needed if each.kind in (RawAttnOut, RawMlpOut)):
                norm, output, _ = self._norm_after(whole, seen)
                readers[whole] = norm.reader(readers[whole], seen[whole], seen[output])
            parts = (each for each in self.needed if each.kind in (Embed, Head, MlpOut))
            in_all = sum((_dot(readers[each], seen[each]) for each in parts), biases + rest)
            self._require_same_logits(in_all, total, "its parts")
        return Decomposition(self._effects(seen, readers), total, biases, rest)

    def _unembedded(self, weights: Sequence[Mapping[int, float]]) -> tuple[Tensor, Tensor]:
        """For each item, the weighted sum of its tokens' rows, and that of their biases."""
        tokens = list(dict.fromkeys(token for its in weights for token in its))
        rows, biases = unembedding_rows(self._probe, tokens)
        factors = torch.tensor([[its.get(token, 0.0) for token in tokens] for its in weights])
        return factors @ rows, factors @ biases

    def _sum_of_parts(self, seen: Seen, layer: int, is_edited: bool = False) -> Tensor:
        """That layer's input plus its attention's and its MLP's. With heads, that is its output."""
        entering = seen[Whole(layer - 1, ResidPost) if layer else Whole(0, Embed)]
        parts = [entering, *(seen.get(Whole(layer, kind)) for kind in (AttnOut, MlpOut))]
        written = [part for part in parts if part is not None]
        output = seen[Whole(layer, ResidPost)]
        fault = f"layer {layer}'s output is not its input plus its attention's and its MLP's"
        if any(part.shape != output.shape for part in written):
            raise Unsupported(fault)
        in_sum = torch.stack(written).sum(dim=0)
        if layer in self._with_heads and not is_edited:
            _require_close(in_sum, output, self._backend, fault)
        return in_sum

    def _back_through_layers(
        self, of_stream: Tensor, seen: Seen, sums: Sequence[Tensor], tokens: Sequence[int]
    ) -> tuple[dict[Whole, Tensor], Tensor]:
        """For each site, the reader of the stream that it writes to; and the effect of the rest.

        `sums` are of each layer's parts. The rest is what layers without heads, and edits, add.
        """
        edits, rest = TokenEdits(self._layout, tokens), torch.zeros(len(tokens))
        of_output, of_parts = {}, {}
        for layer in reversed(range(self._backend.n_layers)):
            output, is_edited = Whole(layer, ResidPost), layer in self._edited_layers
            in_sum, of_output[layer] = sums[layer], of_stream
            if is_edited and layer not in self._with_heads:
                raise Unsupported(f"layer {layer} has no heads, and its output is edited")
            if is_edited:
                edit = partial(edits.apply, self._layout.address(output).place)
                of_stream = _reader_through(edit, in_sum, of_stream, layer)
            if is_edited or layer not in self._with_heads:
                rest += _dot(of_output[layer], seen[output]) - _dot(of_stream, in_sum)
            of_parts[layer] = of_stream
        readers = {
            whole: (of_output if whole.kind is ResidPost else of_parts)[whole.layer]
            for whole in self.needed
        }
        return readers, rest

    def _norm_after(self, whole: Whole, seen: Seen) -> tuple["_FrozenNorm", Whole, str]:
        """For a site in attention or an MLP: the norm that ends that, its output, and in words."""
        block, in_attention = self._layout.blocks[whole.layer], whole.kind in (Head, RawAttnOut)
        end = block.attention_end if in_attention else block.mlp_end
        output = Whole(whole.layer, AttnOut if in_attention else MlpOut)
        if output not in seen:
            raise Unsupported(f"layer {whole.layer} has no one MLP that adds to the stream")
        subject = f"what layer {whole.layer}'s {'attention' if in_attention else 'MLP'} writes"
        norm = _FrozenNorm(end if end and is_norm(end) else None, subject, self._backend)
        return norm, output, subject

    def _through_projection(
        self, whole: Whole, seen: Seen, of_stream: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The reader of a layer's heads or neurons, and the effect of the biases after them."""
        block, is_heads = self._layout.blocks[whole.layer], whole.kind is Head
        projection: Any = block.output_projection if is_heads else block.down_projection
        norm, output, subject = self._norm_after(whole, seen)
        weight, bias = weight_of(projection), projection.bias
        projected = float32_linear(seen[whole].to(weight.device), weight, bias).cpu()
        of_projected = norm.reader(of_stream, projected, seen[output])
        of_biases = _dot(of_stream, norm.bias)
        if bias is not None:
            of_biases = of_biases + _dot(of_projected, bias.float().cpu())
        in_all = _dot(of_stream, norm.bias) + _dot(of_projected, projected)
        self._require_same_logits(in_all, _dot(of_stream, seen[output]), f"the parts of {subject}")
        return (of_projected.to(weight.device) @ weight.float()).cpu(), of_biases

    def _require_same_logits(self, in_all: Tensor, whole: Tensor, subject: str) -> None:
        error = float((in_all - whole).abs().max())
        if error > _ROUNDING_OF_LOGITS[self._backend.dtype]:
            raise Unsupported(f"{subject} miss the whole by {error:.2g} logits")

    def _effects(self, seen: Seen, readers: Mapping[Whole, Tensor]) -> list[Tensor]:
        by_feature: dict[Site, Tensor] = {}

        def products(site: Site) -> Tensor:
            """[item, feature], for a direction, a `Whole`, or all the features of an SAE."""
            address, whole = self._layout.address(site), _whole_of(site)
            host = self._layout.address(site.host)
            values, reader = (host.read(x[whole], slice(None)) for x in (seen, readers))
            if address.coordinates is None:
                return values * reader
            return address.coordinates.of(values) * address.coordinates.gradient(values, reader)

        effects = []
        for site in self._sites:
            around = Whole.around(site)
            if isinstance(site, InSite) and isinstance(around, Whole):
                effects.append(products(site).sum(dim=1))
                continue
            if around not in by_feature:
                by_feature[around] = products(around)
            effects.append(self._backend.part_of(site, by_feature[around]).sum(dim=1))
        return effects


@torch.enable_grad()
def _reader_through(edit: Transform, stream: Tensor, of_output: Tensor, layer: int) -> Tensor:
    """The reader of the stream before an edit, which must be linear near it, but for a shift."""

    def slope_at(scale: float) -> Tensor:
        leaf = (scale * stream).requires_grad_()
        return torch.autograd.grad(edit(leaf), leaf, of_output)[0]

    # On either side, since a feature's gate may flip on one.
    reader, nearby = slope_at(1), torch.stack([slope_at(0.999), slope_at(1.001)])
    bends = (nearby - reader).norm(dim=2).amin(dim=0)
    if (bends > _OF_SLOPE * reader.norm(dim=1)).any():
        raise Unsupported(f"an edit of layer {layer}'s output is not linear")
    return reader


class _FrozenNorm:
    """A layer norm, an RMS norm or none, as `scale * gain * input + bias`, perhaps centred first.

    Its gain and bias are read off its output, and so need no names.
    """

    def __init__(self, norm: nn.Module | None, subject: str, backend: Backend) -> None:
        self._subject, self._backend = subject, backend
        self._gain, self.bias, self._centres = torch.ones(()), torch.zeros(()), False
        if norm is None:
            return
        like = next(norm.parameters(), backend.module.get_input_embeddings().weight)
        width = backend.sample_of(ResidPost(0)).shape[1]
        signs = 1.0 - 2 * (torch.arange(width) % 2)
        trials = _LARGE * torch.stack([torch.zeros(width), torch.ones(width), signs])
        try:
            with torch.no_grad():
                self.bias, of_ones, of_signs = norm.forward(trials.to(like)[None])[0].float().cpu()
        except (RuntimeError, TypeError, ValueError):
            raise Unsupported(f"the norm before {subject} is not of one stream") from None
        self._centres = torch.allclose(of_ones, self.bias, atol=1e-3)
        self._gain = (of_signs - self.bias) / self._centred(signs)

    def reader(self, of_output: Tensor, inputs: Tensor, outputs: Tensor) -> Tensor:
        """Of its `inputs`, at the scale that made those `outputs` of them."""
        fault = f"{self._subject} is not a plain norm or projection of what comes before it"
        if inputs.shape != outputs.shape:
            raise Unsupported(fault)
        unscaled = self._gain * self._centred(inputs)
        scale = _dot(outputs - self.bias, unscaled) / _dot(unscaled, unscaled).clamp(min=1e-30)
        _require_close(scale[:, None] * unscaled + self.bias, outputs, self._backend, fault)
        return scale[:, None] * self._centred(self._gain * of_output)

    def _centred(self, rows: Tensor) -> Tensor:
        return rows - rows.mean(dim=-1, keepdim=True) if self._centres else rows


def _whole_of(site: Site) -> Whole:
    return cast(Whole, Whole.around(site.host.at(None)))


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(dim=-1)


def _require_close(found: Tensor, expected: Tensor, backend: Backend, fault: str) -> None:
    allowed = _ROUNDING[backend.dtype] * expected.norm(dim=1)
    if not ((found - expected).norm(dim=1) <= allowed).all():
        raise Unsupported(fault)
