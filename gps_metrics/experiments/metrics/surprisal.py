"""Surprisal as a metric: -log2 P of some of a prompt's own tokens, given those before them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from numbers import Integral

from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import SIDES, Pair, Side
from gps_metrics.data.inputs.writing_systems import SPACES, WORD
from gps_metrics.data.sites import Position
from gps_metrics.engine.request import Prompt, edits_of
from gps_metrics.engine.text.items import EncodedPair
from gps_metrics.engine.text.positions import has_several_tokens, is_an_index
from gps_metrics.engine.text.prompts import EncodedPrompt
from gps_metrics.experiments.metrics.log_probs import (
    NO_SPACE,
    WORD_BOUNDARY,
    NextToken,
    log_probs_of,
)
from gps_metrics.experiments.metrics.scoring import SPACES_MENDED, FinalStates, ScoredPass, Scorer
from gps_metrics.model import Model, after_document_start


def surprisal_of(position: Position = "all", *, whole_word: bool = False) -> Scorer:
    """A `metric=` for any experiment: the surprisal at `position`, in bits, as in `surprisal`.

    It is higher where the model expects the words less. A word is predicted at the token before
    it, so only sites at "before NAME" or earlier can change how its first token is expected.

    Args:
        position: one of the pairs', which may be several words long, or "all".
        whole_word: as in `surprisal`.
    """
    return Surprisal(position, whole_word)


class Stretch:
    """Adjacent tokens of a prompt, and the probabilities that their surprisal is made of.

    A prompt's very first token has no prediction, and is left out. With `whole_word`, a leading
    space counts toward the word before it (Pimentel and Meister 2024; Oh and Schuler 2024). That
    factor is applied before punctuation too, or a word's surprisal would depend on what follows it.
    Whatever does follow is divided by the same factor, so that stretches add up.
    """

    def __init__(
        self, model: Model, encoded: EncodedPrompt, indices: Sequence[int], whole_word: bool
    ) -> None:
        tokens = encoded.tokens
        # Each outcome's row is the index of the token at which it is predicted.
        self.multiplied: list[NextToken] = [
            (index - 1, tokens[index]) for index in indices if index
        ]
        self.divided: list[NextToken] = []
        if not (whole_word and indices):
            return

        def ends_a_word(index: int) -> bool:
            return tokens[index] not in model.backend.encoder.markers and encoded.ends_a_word(index)

        first, last = indices[0], indices[-1]
        if ends_a_word(last):
            self.multiplied.append((last, WORD_BOUNDARY))
        if first == 1 and encoded.starts_with_bos:
            has_a_space = tokens[first] in model.backend.encoder.word_starts
            self.divided.append((0, WORD_BOUNDARY if has_a_space else NO_SPACE))
        elif first and ends_a_word(first - 1):
            self.divided.append((first - 1, WORD_BOUNDARY))

    def outcomes(self, first_row: int = 0) -> list[NextToken]:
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
        if not isinstance(position, str | Integral):
            raise CircuitError(
                f'{position!r:.60} is not a position. Name one of the pairs\' positions, or "all".'
            )
        self._position, self._whole_word, self._cuts_prompts = position, whole_word, cuts_prompts
        of_what = "the whole prompt" if position == "all" else position
        self.name = f"{'whole-word ' if whole_word else ''}surprisal of {of_what}"

    def passes(self, item: EncodedPair, side: Side) -> list[ScoredPass]:
        indices = self.indices(item, side)
        if indices == [0]:
            raise item.error(
                f"{self._position!r} is the {side} prompt's first token, which has no surprisal"
                " with nothing before it. Measure later words or, outside a chat, leave out"
                " bos=False."
            )
        self._require_whole_tokens(item, side)
        if self._is_before_edits(item, side):
            raise item.error(
                f"the model's edits all come too late to change the {self.name}, since a word is"
                " predicted at the token before it. To measure their effect, edit the site without"
                " a position, as site.at(None)."
            )
        # The state at its last token says whether the word ends there.
        read = range(max(indices[0] - 1, 0), indices[-1] + self.reads_word_end(item))
        return [ScoredPass(item.prompt(side)[: read.stop if self._cuts_prompts else None], read)]

    def reads_word_end(self, item: EncodedPair) -> bool:
        """As was asked, or since its last word in one prompt starts that in the other."""
        both = self.tokens_through(item)
        return self._whole_word or (len(both) == 2 and item.splits_last_word(*both))

    def tokens_through(self, item: EncodedPair) -> list[Prompt]:
        """Of each prompt that has the position, as far as that goes."""
        both = []
        for side in SIDES if item.pair.corrupted else SIDES[:1]:
            with suppress(CircuitError):
                both.append(item.encoded(side).tokens[: self.indices(item, side)[-1] + 1])
        return both

    def require_one_measure(self, item: EncodedPair) -> None:
        scored = {tuple(item.encoded(s).tokens[i] for i in self.indices(item, s)) for s in SIDES}
        if len(scored) > 1:
            raise item.error(
                f"the {self.name} is of other words in each prompt, so no patch can close the gap"
                ' between them. Use unit="raw", or a position that has the same words in both.'
            )

    def reader(self, model: Model, pairs: Sequence[Pair]) -> Model:
        lacking = list(map(self.lacks_a_start, model.backend.encode(pairs)))
        if not any(lacking):
            return model
        reader = after_document_start(model)
        if reader is not model and not all(lacking):
            raise CircuitError(
                f"The {self.name} includes the first token of only some of the pairs, which has no"
                " surprisal without a BOS. Pass bos=True, or measure those pairs apart."
            )
        return reader

    def lacks_a_start(self, item: EncodedPair) -> bool:
        """Whether it includes the first token of either prompt, so that both need one before it."""
        for side in SIDES:
            with suppress(CircuitError):  # which comes again if that prompt is scored
                if self.indices(item, side)[0] == 0 and not item.is_chat(side):
                    return True
        return False

    def notes(self, items: Sequence[EncodedPair]) -> list[str]:
        is_whole = self._position == "all"
        has_spaces = is_whole and any(_has_a_last_space(item, "clean") for item in items)
        notes = [SPACES_MENDED] if has_spaces else []
        if not self._whole_word and any(map(self.reads_word_end, items)):
            notes.append("to the end of the word where one prompt's starts the other's")
        return [*notes, "without the first token"] if any(map(self.lacks_a_start, items)) else notes

    def without_edits(self) -> Scorer:
        return Surprisal(self._position, self._whole_word, cuts_prompts=True)

    def scores(self, model: Model, runs: Sequence[FinalStates]) -> list[Tensor]:
        stretches, asked = [], []
        for run in runs:
            encoded, indices = run.item.encoded(run.side), self.indices(run.item, run.side)
            stretches.append(Stretch(model, encoded, indices, self.reads_word_end(run.item)))
            asked.append((run.states, stretches[-1].outcomes(first_row=max(indices[0] - 1, 0))))
        return list(map(Stretch.bits, stretches, log_probs_of(model, asked)))

    def _require_whole_tokens(self, item: EncodedPair, side: Side) -> None:
        if self._spills_over(item, side):
            raise item.error(
                f"a token reaches beyond {self._position!r}, so the {self.name} would include text"
                " beside it. Check it with tokens_at, and widen the position to whole tokens."
            )
        if self._splits_a_word(item, side):
            raise item.error(
                f"{self._position!r} is one token of a longer word. Give the word a position of its"
                " own or, for that token alone, give its index."
            )

    def _is_before_edits(self, item: EncodedPair, side: Side) -> bool:
        read = item.prompt(side)[: self.indices(item, side)[-1] + self.reads_word_end(item)]
        positions = {site.position for site in item.edited_sites} or {None}
        return None not in positions and not any(map(edits_of, read))

    def _splits_a_word(self, item: EncodedPair, side: Side) -> bool:
        """Positions such as "critical+1" count tokens, where a reader may have meant words."""
        positions = item.positions(side)
        is_given = self._position in item.pair.positions or is_an_index(self._position)
        if is_given or has_several_tokens(self._position):
            return False
        token = item.span_at(self._position, side)
        words = WORD.finditer(positions.encoded.text)
        return any(word.start() < edge < word.end() for word in words for edge in astuple(token))

    def indices(self, item: EncodedPair, side: Side) -> list[int]:
        """The tokens whose surprisal it is."""
        positions, indices = item.positions(side), item.tokens_at(self._position, side)
        if self._position == "all" and _has_a_last_space(item, side):
            end = len(positions.encoded.text.rstrip(SPACES))
            return [
                index for index in indices if positions.encoded.span_of(index, index).start < end
            ]
        is_text = positions.span_of(self._position) is not None
        return positions.with_leading_space(indices) if is_text else indices

    def _spills_over(self, item: EncodedPair, side: Side) -> bool:
        positions = item.positions(side)
        if (span := positions.span_of(self._position)) is None:
            return False
        covered, text = item.span_at(self._position, side), positions.encoded.text
        return bool((text[covered.start : span.start] + text[span.end : covered.end]).strip())


def _has_a_last_space(item: EncodedPair, side: Side) -> bool:
    """One that strays after a text, as in a spreadsheet's cell, and is no part of it."""
    text = getattr(item.meant, side)
    return not item.pair.literal and text.rstrip(SPACES) not in (text, "")
