"""The model's own full forward pass, and the check that the fast engine reproduces it."""

from typing import Any

import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Head
from gps_metrics.models.architecture import UnsupportedLayout, blocks, logits_of, unembedding_in_float32
from gps_metrics.models.engine import Edit, Prompt, Variant, columns_of
from gps_metrics.models.fast import FastEngine
from gps_metrics.models.hardware import is_out_of_memory

# Rounding error allowed in the self-check, as a share of the spread of the logits.
_TOLERANCE = {torch.float32: 1e-3, torch.bfloat16: 0.15}


def plain_logits(module: Any, prompt: Prompt) -> Tensor:
    """All logits at the last token. Only the unembedding's product is redone, in float32."""
    tokens = torch.tensor([prompt], device=module.get_input_embeddings().weight.device)
    with unembedding_in_float32(module):
        return module(input_ids=tokens, use_cache=False, logits_to_keep=1).logits[0, -1].float().cpu()


def require_finite(values: Tensor, subject: str) -> Tensor:
    if not values.isfinite().all():
        raise CircuitError(
            f"{subject}: the forward pass gave NaN or infinity. Check the checkpoint's weights, "
            "or try --circuit-dtype=float32."
        )
    return values


def checked_fast_engine(module: Any, name: str, opening: Prompt) -> FastEngine:
    """A fast engine for `module`, once it has matched plain passes, both unpatched and patched."""
    vocabulary = len(module.get_output_embeddings().weight)
    tokens = list(range(0, vocabulary, max(1, vocabulary // 256)))
    prompts = [opening, opening[:3] + opening[:3:-1]]
    expected = [require_finite(plain_logits(module, prompt), name) for prompt in prompts]
    try:
        engine = FastEngine(module)
        _, runs = next(engine.run([prompts]))
        head, index = Head(len(blocks(module)) // 2, 0), len(opening) - 2
        edit = Edit(head, [index], runs.read(prompts[1], head, [1]))
        states = runs.finish([*map(Variant, prompts), Variant(opening, [edit])], lambda _: None)
        expected.append(_plain_patched(module, opening, edit))
        wanted = torch.stack(expected)[:, tokens]
        error = (logits_of(module, states, tokens) - wanted).square().mean(dim=1).sqrt().max()
        if not error <= _TOLERANCE[module.dtype] * wanted.std(dim=1).max():
            raise UnsupportedLayout(f"its logits are off by {error:.2g}")
    except (UnsupportedLayout, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as cause:
        if is_out_of_memory(cause):
            raise
        raise CircuitError(
            f"{name}: the fast engine cannot reproduce this model ({cause}). "
            'Use --circuit-engine=transformer_lens, or engine="transformer_lens" in Python.'
        ) from cause
    return engine


def _plain_patched(module: Any, prompt: Prompt, edit: Edit) -> Tensor:
    n_heads = module.config.get_text_config().num_attention_heads

    def write(_: Any, inputs: tuple[Tensor]) -> None:
        heads = inputs[0][0]
        heads[list(edit.indices), columns_of(edit.site, heads.shape[1], n_heads)] = edit.values.to(heads)

    with blocks(module)[edit.site.layer].projection.register_forward_pre_hook(write):
        return plain_logits(module, prompt)
