"""The log probabilities of chosen tokens, without holding all logits of many states at once."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.numerics.transfers import index_for, take, to_device
from gps_metrics.engine.numerics.unembedding import require_finite
from gps_metrics.model import Model

ROWS_AT_ONCE = 128  # of the whole vocabulary's logits
# In place of a token: any that starts a word or ends the text, and any that does not start a word.
WORD_BOUNDARY, NO_SPACE = -1, -2
# As a boundary, or else punctuation or a line break.
WORD_END = -3

# A row of some states, and a token that might come next there.
NextToken = tuple[int, int]


def log_probs_of(model: Model, asked: Sequence[tuple[Tensor, Sequence[NextToken]]]) -> list[Tensor]:
    """For each set of states, the natural log probability of each of its outcomes."""
    counts = [len(outcomes) for _, outcomes in asked]
    if not any(counts):
        return [torch.empty(0) for _ in asked]
    starts = accumulate((len(states) for states, _ in asked), initial=0)
    rows = [start + row for (_, its), start in zip(asked, starts, strict=False) for row, _ in its]
    tokens = torch.tensor([token for _, outcomes in asked for _, token in outcomes])
    distinct, row_of = distinct_states(take(torch.cat([states for states, _ in asked]), rows))

    members = cache(partial(_members, model))
    order, picked = [], []
    for start in range(0, len(distinct), ROWS_AT_ONCE):
        logits = model.backend.logits(distinct[start : start + ROWS_AT_ONCE], on_device=True)
        (here,) = torch.where((row_of >= start) & (row_of < start + ROWS_AT_ONCE))
        order.append(here)
        picked.append(
            _picked(logits.log_softmax(dim=1), row_of[here] - start, tokens[here], members)
        )
    log_probs = require_finite(torch.cat(picked).cpu(), model.source)
    return list(log_probs[torch.cat(order).argsort()].split(counts))


def kl_divergence(reference: Tensor, log_probs: Tensor) -> Tensor:
    """KL(reference || other) in nats, from their log probabilities along the last axis."""
    return (reference.exp() * (reference - log_probs)).sum(dim=-1)


def distinct_states(states: Tensor) -> tuple[Tensor, Tensor]:
    """The states without repeats, and each one's row among those.

    That saves work, and equal states give equal bits: a patch that changes nothing measures 0.
    """
    if states.requires_grad:
        return states, torch.arange(len(states))
    first_alike: dict[bytes, int] = {}
    rows = enumerate(states.cpu().view(torch.uint8).numpy())
    firsts = [first_alike.setdefault(row.tobytes(), number) for number, row in rows]
    kept, row_of = torch.tensor(firsts, dtype=torch.long).unique(return_inverse=True)
    return take(states, kept), row_of


def _picked(
    log_probs: Tensor, rows: Tensor, tokens: Tensor, members: Callable[..., Tensor]
) -> Tensor:
    """From [row, vocabulary], and on its device: the value of each token, or kind, in its row."""
    picked = log_probs[index_for(log_probs, rows), index_for(log_probs, tokens.clamp(min=0))]
    for kind in (WORD_BOUNDARY, NO_SPACE, WORD_END):
        (of_kind,) = torch.where(tokens == kind)
        if len(of_kind):
            columns = members(kind, log_probs.shape[1], log_probs.device)
            # A boundary is asked for twice: by the word before it, and by the one after.
            distinct, row_of = rows[of_kind].unique(return_inverse=True)
            in_all = take(log_probs, distinct).index_select(1, columns).logsumexp(dim=1)
            picked[index_for(picked, of_kind)] = take(in_all, row_of)
    return picked


def _members(model: Model, kind: int, n_logits: int, device: torch.device) -> Tensor:
    """The tokens of that kind."""
    encoder = model.backend.encoder
    if not encoder.word_starts:
        raise CircuitError(
            f"{model.source}: its tokenizer does not mark where words start, so there is nothing "
            "to correct. Leave out whole_word=True."
        )
    tokens = encoder.word_enders if kind == WORD_END else encoder.word_starts
    is_among_them = np.bincount(np.fromiter(tokens, int), minlength=n_logits)[:n_logits] > 0
    members = torch.from_numpy(~is_among_them if kind == NO_SPACE else is_among_them)
    members[[end for end in model.backend.ends if end < n_logits]] = True
    return to_device(members.nonzero()[:, 0], device)
