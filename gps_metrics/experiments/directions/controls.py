"""What a direction is compared with: a task that means nothing, and directions drawn at random."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

import torch

from gps_metrics.data.directions import Direction
from gps_metrics.data.errors import CircuitError, Inconclusive, as_seed
from gps_metrics.data.inputs.pairs import Pair, TokenId, each_of
from gps_metrics.data.results.intervals import SEED
from gps_metrics.engine.anatomy.coordinates import orthonormal
from gps_metrics.experiments.controls import DRAWS
from gps_metrics.experiments.harness.arguments import require_count
from gps_metrics.model import Model

# A tokenizer's first words are its most common, and so ones that the model can predict.
_COMMON_WORDS = 2000


def random_directions(like: Direction, *, draws: int = DRAWS, seed: int = SEED) -> list[Direction]:
    """Directions in the same site as `like`, and of its rank and `.length`, as a control.

    Each of the `draws` is uniform among all such. The same `seed` gives the same draws.
    """
    require_count("draws", draws)
    if not isinstance(like, Direction):
        raise CircuitError(f"random_directions({like!r:.60}) cannot be drawn. Pass a Direction.")
    # Not the seed itself, from which a search starts.
    own_seed = random.Random(f"control {as_seed(seed)}").getrandbits(63)
    generator = torch.Generator().manual_seed(own_seed)
    shape = orthonormal(like.vectors).shape
    lengths = torch.tensor([math.hypot(*vector) for vector in like.vectors[: shape[0]]])

    def draw(number: int) -> Direction:
        rows = orthonormal(torch.randn(shape, generator=generator)) * lengths[:, None]
        return Direction(like.host, rows, f"random {number}").at(like.position)

    return [draw(number + 1) for number in range(draws)]


def with_arbitrary_answers(model: Model, pairs: Sequence[Pair], seed: int) -> list[Pair]:
    """Each answer becomes an arbitrary word, the same wherever it stands (Arora et al. 2024)."""
    answers = dict.fromkeys(
        x for pair in pairs for x in (*each_of(pair.answer), *each_of(pair.foil))
    )
    in_order = sorted(answers, key=repr)
    word_for = dict(zip(in_order, _arbitrary_words(model, len(answers), seed), strict=True))
    return [
        replace(
            pair,
            answer=tuple(word_for[each] for each in each_of(pair.answer)),
            foil=tuple(word_for[each] for each in each_of(pair.foil)),
        )
        for pair in pairs
    ]


def with_arbitrary_classes(model: Model, pairs: Sequence[Pair], seed: int) -> list[Pair]:
    """Each pair's prompts get two arbitrary words as their answers, in an order drawn for it."""
    words = _arbitrary_words(model, 2, seed)

    def relabelled(pair: Pair) -> Pair:
        # By its texts, so that a pair and its reverse give each prompt the same word.
        texts = sorted([pair.clean, pair.corrupted or ""])
        first, second = random.Random(ascii((seed, texts))).sample(words, 2)
        answer, foil = (first, second) if pair.clean == texts[0] else (second, first)
        return replace(pair, answer=answer, foil=foil)

    return list(map(relabelled, pairs))


def _arbitrary_words(model: Model, count: int, seed: int) -> list[TokenId]:
    encoder = model.backend.encoder
    tokens = sorted(encoder.word_starts or range(model.tokenizer.vocab_size))
    common = (token for token in tokens[: _COMMON_WORDS + count] if token not in encoder.markers)
    words = [token for token in common if model.backend.text_of([token]).strip().isalnum()]
    if len(words) < count:
        raise Inconclusive(
            f"{model.source} has {len(words)} words of one token, too few for a control task with"
            f" {count} answers."
        )
    return list(map(TokenId, random.Random(seed).sample(words, count)))
