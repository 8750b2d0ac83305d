"""The slow reference that the laws hold the library to. It imports nothing from the library.

It runs one prompt at a time, with plain hooks on modules that are named here. An edge's target gets
its input from a sum that is spelt out, and each head gets a forward pass of its own.
"""

import sys
from contextlib import ExitStack, suppress
from functools import cache
from typing import NamedTuple
from unittest import mock

import torch

HEADS, LAYERS = 4, 3
HEAD_INPUTS = ("q", "k", "v")


class Spot(NamedTuple):
    """A site: some columns at one of the points in `_PARTS`, or their component along `vector`.

    With a `decoder` it is a feature: the positive part of their product with `vector`. The points
    ("flow", keys) and ("blocked", keys) are of those token indices.
    """

    point: str
    layer: int
    columns: tuple[int, int] = (0, 1)  # the which-th of so many equal parts
    vector: tuple[float, ...] | None = None
    decoder: tuple[float, ...] | None = None

    def _slice(self, activation):
        which, n_parts = self.columns
        width = activation.shape[1] // n_parts
        return slice(which * width, (which + 1) * width)

    def _unit(self):
        return torch.nn.functional.normalize(torch.tensor([self.vector]))

    def _written_along(self):
        return torch.tensor([self.decoder]) if self.decoder else self._unit()

    def read(self, activation):
        part = activation[:, self._slice(activation)]
        if self.decoder:
            return (part @ torch.tensor([self.vector]).T).relu()
        return part @ self._unit().T if self.vector else part

    def written(self, activation, indices, values):
        step = values - self.read(activation)[indices]
        result = activation.clone()
        if self.vector:
            result[indices, self._slice(activation)] += step @ self._written_along()
        else:
            result[indices, self._slice(activation)] = values.expand_as(step)
        return result


class Write(NamedTuple):
    """At a spot's tokens, `new(old)` is put in. Without `indices`, those are all but the BOS."""

    spot: Spot
    indices: list[int] | None
    new: object


def apply(writes, point, layer, activation):
    for spot, indices, new in writes:
        if (spot.point, spot.layer) == (point, layer):
            tokens = list(range(1, len(activation))) if indices is None else indices
            activation = spot.written(activation, tokens, new(spot.read(activation)[tokens]))
    return activation


_LLAMA = {
    "layers": "model.layers",
    "final_norm": "model.norm",
    "heads": "self_attn.o_proj",
    "attn": "self_attn",
    "mlp_in": "mlp",
    "hidden": "mlp.down_proj",
    "mlp": "mlp",
    "norm_1": "input_layernorm",
    "norm_2": "post_attention_layernorm",
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
}
_NORMS_AFTER = {"attn": "post_attention_layernorm", "mlp": "post_feedforward_layernorm"}
_NORMS_AFTER |= {"attn_raw": "self_attn", "mlp_raw": "mlp"}
_GEMMA = _LLAMA | _NORMS_AFTER | {"norm_2": "pre_feedforward_layernorm"}
_PARTS = {
    "llama": _LLAMA,
    "qwen3": _LLAMA,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "olmo2": _LLAMA | _NORMS_AFTER | {"norm_1": None, "norm_2": None},
    "gpt2": _LLAMA
    | {"layers": "transformer.h", "final_norm": "transformer.ln_f", "qkv": ("attn.c_attn",)}
    | {"heads": "attn.c_proj", "attn": "attn", "hidden": "mlp.c_proj"}
    | {"norm_1": "ln_1", "norm_2": "ln_2"},
    "gpt_neox": _LLAMA
    | {"layers": "gpt_neox.layers", "final_norm": "gpt_neox.final_layer_norm"}
    | {"heads": "attention.dense", "attn": "attention", "hidden": "mlp.dense_4h_to_h"}
    | {"qkv": ("attention.query_key_value",)},
    # ALiBi, and an attention and an MLP that add the residual stream themselves.
    "bloom": {
        "layers": "transformer.h",
        "final_norm": "transformer.ln_f",
        "heads": "self_attention.dense",
    }
    | {"attn": "self_attention.dense", "hidden": "mlp.dense_4h_to_h", "mlp": "mlp.dense_4h_to_h"},
}
_INPUTS = ("embed", "heads", "mlp_in", "hidden")
_POINTS = (*_INPUTS, "attn_raw", "attn", "mlp_raw", "mlp", "resid")


def _frozen(norm, whole, part):
    """What a norm makes of a part of its input, at the scale that the whole has."""
    if isinstance(norm, torch.nn.LayerNorm):
        whole, part = whole - whole.mean(), part - part.mean()
    gain = norm.weight + ("Gemma" in type(norm).__name__)
    epsilon = getattr(norm, "eps", None) or norm.variance_epsilon
    return gain * part / (whole.square().mean() + epsilon).sqrt()


class _FarEnough(Exception):
    """The rest of a pass is not needed."""


class Reference:
    def __init__(self, module):
        self.module, self.family = module.requires_grad_(False), module.config.model_type
        self._parts = _PARTS[self.family]

    def part(self, name, layer):
        block = self.module.get_submodule(f"{self._parts['layers']}.{layer}")
        if name in ("embed", "resid"):
            return block
        path = self._parts.get(name)
        return block.get_submodule(path) if path else None

    def run(self, tokens, writes=(), flows=()):
        """All logits, and what each point had once it was written, with a row for each token.

        Of the points of flows, it has those that are written and those among `flows`.
        """
        seen = {}
        of_keys = {*flows, *(w.spot.point for w in writes if isinstance(w.spot.point, tuple))}

        def visit(point, layer, activation):
            seen[point, layer] = apply(writes, point, layer, activation[0])
            return seen[point, layer][None].clone()

        def before(point, layer):
            return lambda _, inputs: (visit(point, layer, inputs[0]), *inputs[1:])

        def after(point, layer):
            return lambda _, __, output: (
                (visit(point, layer, output[0]), *output[1:])
                if isinstance(output, tuple)
                else visit(point, layer, output)
            )

        with ExitStack() as hooks:
            if "qkv" in self._parts:
                hooks.enter_context(self._visiting_attention(visit, of_keys))
            for layer in range(LAYERS):
                for point in _POINTS:
                    if (part := self.part(point, layer)) is None or (point == "embed" and layer):
                        continue
                    if point in _INPUTS:
                        hooks.enter_context(part.register_forward_pre_hook(before(point, layer)))
                    else:
                        hooks.enter_context(part.register_forward_hook(after(point, layer)))
            logits = self.module(torch.tensor([tokens]), use_cache=False).logits[0]
        return logits, seen

    def patterns(self, tokens, writes=()):
        """For each layer, [head, query, key]: the one softmax that it takes."""
        softmax, seen = torch.nn.functional.softmax, []

        def noted(*args, **options):
            seen.append(softmax(*args, **options))
            return seen[-1]

        with mock.patch.object(torch.nn.functional, "softmax", noted):
            self.run(tokens, writes)
        return torch.cat(seen)

    def _visiting_attention(self, visit, of_keys):
        """The points "q", "k" and "v", as attention multiplies them, with a copy for each head;
        and "pattern", which has each head's weights side by side.

        A flow is what attention gives when all other keys have values of 0.
        """
        family = sys.modules[type(self.module).__module__]
        attend = family.eager_attention_forward

        def visited(point, layer, by_head):  # [1, head, token, feature]
            unshared = by_head.repeat_interleave(HEADS // by_head.shape[1], dim=1)
            side_by_side = visit(point, layer, unshared.transpose(1, 2).flatten(2))
            return side_by_side.unflatten(2, (HEADS, -1)).transpose(1, 2)

        def visit_and_attend(attention, *args, **options):
            layer, n_tokens = attention.layer_idx, args[0].shape[2]
            queries, keys, values = (visited(x, layer, args[n]) for n, x in enumerate(HEAD_INPUTS))
            mask = args[3].repeat(1, HEADS, 1, 1)
            for point in (each for each in of_keys if each[0] == "blocked"):
                for query, head in visit(point, layer, torch.zeros(1, n_tokens, HEADS))[
                    0
                ].nonzero():
                    mask[0, head, query, list(point[1])] = -torch.inf

            with mock.patch.dict(vars(attention), num_key_value_groups=1):
                _, weights = attend(attention, queries, keys, values, mask, **options)
                weights = visited("pattern", layer, weights)
                output = (weights @ values).transpose(1, 2)
                for point in (each for each in of_keys if each[0] == "flow"):
                    is_kept = torch.tensor([[key in point[1]] for key in range(n_tokens)])
                    flow = (weights @ (values * is_kept)).transpose(1, 2)
                    output = output - flow + visit(point, layer, flow.flatten(2)).view(flow.shape)
            return output, weights

        return mock.patch.object(family, "eager_attention_forward", visit_and_attend)

    def run_edges(self, tokens, kept, ablations, standing=()):
        """All logits, when only the edges named in `kept` are. The others carry what `ablations`
        make of their source. `standing` are writes that are part of the model.
        """
        outputs = {("embed", 0): self.run(tokens, standing)[1]["embed", 0]}

        @cache
        def present_and_ablated(point, layer):
            return outputs[point, layer], apply(ablations, point, layer, outputs[point, layer])

        def carried(point, layer, names, target):
            """The point's activation, with the part of each source that is not kept ablated."""
            both = present_and_ablated(point, layer)
            parts = zip(names, *(x.chunk(len(names), 1) for x in both), strict=True)
            return torch.cat([a if f"{name}->{target}" in kept else b for name, a, b in parts], 1)

        def stream(target, n_attentions, n_mlps):
            total = carried("embed", 0, ["embed"], target)
            for n in range(n_attentions):
                heads = carried("heads", n, [f"L{n}H{head}" for head in range(HEADS)], target)
                written = self._normed("attn", n, self.part("heads", n)(heads))
                total = total + apply(standing, "attn", n, written)
                if n < n_mlps:
                    total = total + carried("mlp", n, [f"L{n}mlp"], target)
                    total = apply(standing, "resid", n, total)
            return total

        for n in range(LAYERS):
            heads = [
                self._heads(tokens, n, [stream(f"L{n}H{head}{x}", n, n) for x in "qkv"])
                for head in range(HEADS)
            ]
            outputs["heads", n] = apply(
                standing,
                "heads",
                n,
                torch.cat([x.chunk(HEADS, 1)[h] for h, x in enumerate(heads)], 1),
            )
            read = stream(f"L{n}mlp_in", n + (self.family != "gpt_neox"), n)
            mlp_in = apply(standing, "mlp_in", n, self._normed("norm_2", n, read))
            with self.part("hidden", n).register_forward_pre_hook(
                lambda _, inputs, n=n: apply(standing, "hidden", n, inputs[0])
            ):
                written = self._normed("mlp", n, self.part("mlp_in", n)(mlp_in))
            outputs["mlp", n] = apply(standing, "mlp", n, written)

        final = stream("output", LAYERS, LAYERS)
        return self.run(tokens, [Write(Spot("resid", LAYERS - 1), slice(None), lambda _: final)])[0]

    def direct_logits(self, seen, spot):
        """What a spot adds to the last token's logits, with each norm's scale as it was."""
        activation = seen[spot[:2]][-1:]
        written = activation - spot.written(activation, [0], torch.zeros(1, 1))
        if spot.point in ("heads", "hidden"):
            projection = self.part(spot.point, spot.layer)
            written = projection(written) - projection(0 * written)
            end = self.part("attn" if spot.point == "heads" else "mlp", spot.layer)
            if "Norm" in type(end).__name__:
                written = _frozen(end, projection(activation), written)
        final_norm = self.module.get_submodule(self._parts["final_norm"])
        written = _frozen(final_norm, seen["resid", LAYERS - 1][-1:], written)
        return (written @ self.module.get_output_embeddings().weight.T)[0]

    def uncapped(self, logits):
        cap = getattr(self.module.config, "final_logit_softcapping", None)
        return cap * torch.atanh(logits / cap) if cap else logits

    def _normed(self, name, layer, activation):
        part = self.part(name, layer)
        return part(activation) if "Norm" in type(part).__name__ else activation

    def _heads(self, tokens, layer, streams):
        """All of a layer's heads, with queries, keys and values from those three streams."""
        block = self.part("resid", layer)
        projections = [block.get_submodule(path) for path in self._parts["qkv"]]
        inputs = [self._normed("norm_1", layer, each)[None] for each in streams]
        if len(projections) == 3:
            results = [projection(x) for projection, x in zip(projections, inputs, strict=True)]
        else:
            # GPT-2 has all queries first, and GPT-NeoX has each head's three side by side.
            groups = 1 if self.family == "gpt2" else HEADS
            fused = [projections[0](x).unflatten(2, (groups, 3, -1)) for x in inputs]
            results = [torch.stack([x[:, :, :, n] for n, x in enumerate(fused)], 3).flatten(2)]
        seen = []

        def note_and_stop(_, heads):
            seen.append(heads[0][0])
            raise _FarEnough

        with ExitStack() as hooks, suppress(_FarEnough):
            for projection, result in zip(projections, results, strict=True):
                hooks.enter_context(projection.register_forward_hook(lambda *_, x=result: x))
            hooks.enter_context(self.part("heads", layer).register_forward_pre_hook(note_and_stop))
            self.module(torch.tensor([tokens]), use_cache=False)
        return seen[0]

    def edges(self):
        """The name of every edge."""
        sources, edges = ["embed"], []
        for n in range(LAYERS):
            heads = [f"L{n}H{head}" for head in range(HEADS)]
            edges += [f"{source}->{head}{x}" for source in sources for head in heads for x in "qkv"]
            read = sources if self.family == "gpt_neox" else sources + heads
            edges += [f"{source}->L{n}mlp_in" for source in read]
            sources += [*heads, f"L{n}mlp"]
        return edges + [f"{source}->output" for source in sources]
