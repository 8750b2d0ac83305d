"""The model's own forward pass, with no executor in between."""

from typing import Any

import torch
from torch import Tensor

from gps_metrics.engine.anatomy.points import PassShape
from gps_metrics.engine.executors.passes import Visits, visiting
from gps_metrics.engine.numerics.unembedding import product_in_float32
from gps_metrics.engine.request import Prompt


def plain_logits(
    module: Any, prompt: Prompt, n_last: int = 1, visits: Visits | None = None
) -> Tensor:
    """[token, vocabulary], for the last tokens. The unembedding's product is in float32."""
    tokens = torch.tensor([prompt], device=module.get_input_embeddings().weight.device)
    visited = visiting(visits or {}, PassShape(*tokens.shape))
    with product_in_float32(module.get_output_embeddings()), visited:
        logits = module(input_ids=tokens, use_cache=False, logits_to_keep=n_last).logits
    return logits[0, -n_last:].float().cpu()
