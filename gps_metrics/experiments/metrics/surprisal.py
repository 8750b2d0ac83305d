"""Surprisal as a metric: -log2 P of some of a prompt's own tokens, given those before them."""

import math
from collections.abc import Sequence
from dataclasses import astuple

from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Side
from gps_metrics.data.inputs.writing_systems import WORD
from gps_metrics.data.sites import Position
from gps_metrics.engine.model import Model
from gps_metrics.engine.request import EditedToken
from gps_metrics.engine.text.items import EncodedPair, warn_about
from gps_metrics.engine.text.tokens import Encoded
from gps_metrics.experiments.metrics.log_probs import NO_SPACE, WORD_BOUNDARY, Outcome, log_probs_of
from gps_metrics.experiments.metrics.scoring import FinalStates, ScoredPass, Scorer


def surprisal_of(position: Position = "all", *, whole_word: bool = False) -> Scorer:
    """A `metric=` for any experiment: the surprisal at `position`, in bits, as in `surprisal`.

    It is higher where the model expects the words less. A word is predicted at the token before
    it, so only sites at "before NAME" or earlier can change how its first token is expected.

    Args:
        position: one of the pairs', which may be several words long, or "all".
        whole_word: as in `surprisal`.
    """
    return Surprisal(position, whole_word)


def warn_of_first_tokens(items: Sequence[EncodedPair], measure: str) -> None:
    """Warn that the `measure` of those items lacks their first token."""
    if items:
        fact = f"without a BOS, the first token has no surprisal, and {measure} leaves it out."
        warn_about(items, f"{fact} {items[0].bos_remedy}")


class Stretch:
    """Adjacent tokens of a prompt, and the probabilities that their surprisal is made of.

    A prompt's very first token has no prediction, and is left out. With `whole_word`, a leading
    space counts toward the word before it (Pimentel and Meister 2024; Oh and Schuler 2024). That
    factor is applied before punctuation too, or a word's surprisal would depend on what follows it.
    Whatever does follow is divided by the same factor, so that stretches add up.
    """

    def __init__(
        self, model: Model, encoded: Encoded, indices: Sequence[int], whole_word: bool
    ) -> None:
        tokens = encoded.tokens
        # Each outcome's row is the index of the token at which it is predicted.
        self.multiplied: list[Outcome] = [(index - 1, tokens[index]) for index in indices if index]
        self.divided: list[Outcome] = []
        if not (whole_word and indices):
            return

        def ends_a_word(index: int) -> bool:
            return tokens[index] not in model.markers and encoded.ends_a_word(index)

        first, last = indices[0], indices[-1]
        if ends_a_word(last):
            self.multiplied.append((last, WORD_BOUNDARY))
        if first and first == encoded.own.start:
            has_a_space = tokens[first] in model.word_starts
            self.divided.append((0, WORD_BOUNDARY if has_a_space else NO_SPACE))
        elif first and ends_a_word(first - 1):
            self.divided.append((first - 1, WORD_BOUNDARY))

    def outcomes(self, first_row: int = 0) -> list[Outcome]:
        """For states that start at the token `first_row`."""
        return [(row - first_row, token) for row, token in self.multiplied + self.divided]

    def bits(self, log_probs: Tensor) -> Tensor:
        """Its surprisal, given the log probabilities of its `outcomes`."""
        multiplied, divided = log_probs.split([len(self.multiplied), len(self.divided)])
        return (divided.sum() - multiplied.sum()) / math.log(2)


class Surprisal(Scorer):
    """What `surprisal_of` gives."""

    unit, reads_answers = "bits", False
    range = (0.0, float("inf"))

    def __init__(self, position: Position, whole_word: bool, cuts_prompts: bool = False) -> None:
        if not isinstance(position, str | int):
            raise CircuitError(
                f'{position!r:.60} is not a position. Name one of the pairs\' positions, or "all".'
            )
        self._position, self._whole_word, self._cuts_prompts = position, whole_word, cuts_prompts
        of_what = "the whole prompt" if position == "all" else position
        self.name = f"{'whole-word ' * whole_word}surprisal of {of_what}"

    def passes(self, item: EncodedPair, side: Side) -> list[ScoredPass]:
        indices = self.indices(item, side)
        if indices == [0]:
            raise item.error(
                f"{self._position!r} is the {side} prompt's first token, which has no surprisal "
                f"without a BOS before it. {item.bos_remedy}"
            )
        # The state at its last token says whether the word ends there.
        read = range(max(indices[0] - 1, 0), indices[-1] + self._whole_word)
        return [ScoredPass(item.prompt(side)[: read.stop if self._cuts_prompts else None], read)]

    def without_edits(self) -> Scorer:
        return Surprisal(self._position, self._whole_word, cuts_prompts=True)

    def scores(self, model: Model, runs: Sequence[FinalStates]) -> list[Tensor]:
        stretches, asked = [], []
        for run in runs:
            encoded, indices = run.item.encoded(run.side), self.indices(run.item, run.side)
            stretches.append(Stretch(model, encoded, indices, self._whole_word))
            asked.append((run.states, stretches[-1].outcomes(first_row=max(indices[0] - 1, 0))))
        return list(map(Stretch.bits, stretches, log_probs_of(model, asked)))

    def warn(self, model: Model, items: Sequence[EncodedPair], sides: Sequence[Side]) -> None:
        warn_of_first_tokens(
            [item for item in items if any(self._loses_its_start(item, side) for side in sides)],
            f"the {self.name}",
        )
        warn_about(
            [item for item in items if any(self._spills_over(item, side) for side in sides)],
            f"a token reaches beyond {self._position!r}, so the {self.name} includes text beside "
            "it. Check it with tokens_at, and widen the position to whole tokens.",
        )
        warn_about(
            [item for item in items if any(self._splits_a_word(item, side) for side in sides)],
            f"{self._position!r} is one token of a longer word, so the {self.name} is not that "
            "word's. Give the word a position of its own.",
        )
        warn_about(
            [item for item in items if all(self._is_before_edits(item, side) for side in sides)],
            f"the model's edits all come too late to change the {self.name}, since a word is"
            " predicted at the token before it. To measure their effect, edit the site without a"
            " position, as site.at(None).",
        )

    def _is_before_edits(self, item: EncodedPair, side: Side) -> bool:
        read = item.prompt(side)[: self.indices(item, side)[-1] + self._whole_word]
        return bool(item.edited_sites) and not any(isinstance(x, EditedToken) for x in read)

    def _splits_a_word(self, item: EncodedPair, side: Side) -> bool:
        """Positions such as "critical+1" count tokens, where a reader may have meant words."""
        positions = item.positions(side)
        if self._position == "all" or positions.span_of(self._position):
            return False
        token = item.span_at(self._position, side)
        words = WORD.finditer(positions.encoded.text)
        return any(word.start() < edge < word.end() for word in words for edge in astuple(token))

    def indices(self, item: EncodedPair, side: Side) -> list[int]:
        """The tokens whose surprisal it is."""
        positions, indices = item.positions(side), item.tokens_at(self._position, side)
        is_text = positions.span_of(self._position) is not None
        return positions.with_leading_space(indices) if is_text else indices

    def _loses_its_start(self, item: EncodedPair, side: Side) -> bool:
        """Whole sentences still compare fairly if they start with the same token."""
        if self.indices(item, side)[0] > 0:
            return False
        if self._position != "all" or item.pair.corrupted is None:
            return self._position != "all"
        return item.encoded("clean").tokens[0] != item.encoded("corrupted").tokens[0]

    def _spills_over(self, item: EncodedPair, side: Side) -> bool:
        positions = item.positions(side)
        if (span := positions.span_of(self._position)) is None:
            return False
        covered, text = item.span_at(self._position, side), positions.encoded.text
        return bool((text[covered.start : span.start] + text[span.end : covered.end]).strip())
