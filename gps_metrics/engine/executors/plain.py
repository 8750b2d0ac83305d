"""The model's own forward pass, with no executor in between."""

from typing import Any

import torch
from torch import Tensor

from gps_metrics.engine.numerics.unembedding import product_in_float32
from gps_metrics.engine.request import Prompt


def plain_logits(module: Any, prompt: Prompt, n_last: int = 1) -> Tensor:
    """All logits, a row for each of the last tokens. The unembedding's product is in float32."""
    tokens = torch.tensor([prompt], device=module.get_input_embeddings().weight.device)
    with product_in_float32(module.get_output_embeddings()):
        logits = module(input_ids=tokens, use_cache=False, logits_to_keep=n_last).logits
    return logits[0, -n_last:].float().cpu()
