"""A pair as one model reads it, which is all that an experiment asks about an item's tokens.

It joins the pair's two prompts (`prompts.py`), their `positions.py` and its `answers.py`.
"""

import copy
import warnings
from collections.abc import Sequence
from dataclasses import astuple
from functools import cached_property

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.inputs.pairs import Pair, Side, Span
from gps_metrics.data.inputs.spaces import with_spaces_mended
from gps_metrics.data.sites import Position, Site
from gps_metrics.engine.model_edits import ModelEdit, marked
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.answers import AnswerTokens, splits_last_word
from gps_metrics.engine.text.positions import Positions, count_shared, is_an_index
from gps_metrics.engine.text.prompts import (
    EncodedPrompt,
    SpacedWord,
    labelled_words,
    shares_a_token,
    tokens_of_words,
    words_of,
)
from gps_metrics.engine.text.tokens import Encoder


class EncodedPair:
    """An item: a pair, under the `name` that measurements give it. Indices count an added BOS.

    `pair` is as the user gave it, and `meant` as it is read: with its stray spaces mended. Its
    prompts have the tokens at the `sources` marked, for flows.
    """

    def __init__(
        self,
        name: str,
        pair: Pair,
        encoder: Encoder,
        edits: Sequence[ModelEdit] = (),
        any_length: bool = False,
        sources: Sequence[Position] = (),
    ) -> None:
        self._any_length, self.sources = any_length, sources
        self.name, self.pair, self._encoder, self._edits = name, pair, encoder, edits
        self.meant = with_spaces_mended(pair) if encoder.joins_spaces else pair
        self._answers = AnswerTokens(pair, self.meant, encoder, self.error)
        self._encoded: dict[Side, EncodedPrompt] = {}
        self._positions: dict[Side, Positions] = {}
        self._prompts: dict[Side, Prompt] = {}

    def against(self, donor: "EncodedPair", side: Side) -> "EncodedPair":
        """This item with another's prompt, and its positions, in place of its corrupted one."""
        item = copy.copy(self)
        item._positions = {"clean": self.positions("clean"), "corrupted": donor.positions(side)}
        item._prompts = {}
        vars(item).pop("shared", None)
        return item

    def reading(self, side: Side, prompt: Prompt) -> "EncodedPair":
        """This item, of whose text on that side the model runs only `prompt`."""
        item = copy.copy(self)
        item._prompts = {side: prompt}
        return item

    def is_chat(self, side: Side) -> bool:
        """Whether that prompt is in a chat template."""
        text, opening = getattr(self.pair, side), self.pair._facts.chat_opening
        return bool(opening and text.startswith(opening)) or self._encoder.chat.opens(text)

    @property
    def edited_sites(self) -> list[Site]:
        """Those that the model's own edits change."""
        return [edit.site for edit in self._edits]

    @property
    def subject(self) -> str:
        """How messages name it."""
        return self.pair._facts.origin or f'Pair "{self.name}"'

    def error(self, problem: str) -> CircuitError:
        """An error that names the pair, and then the problem."""
        return CircuitError(f"{self.subject}: {problem}")

    def prompt(self, side: Side) -> Prompt:
        """What the model runs for its clean or its corrupted prompt."""
        if side not in self._prompts:
            self._prompts[side] = marked(self.positions(side), self._edits, self.sources)
        return self._prompts[side]

    def encoded(self, side: Side) -> EncodedPrompt:
        """That prompt's text, and its plain tokens."""
        return self.positions(side).encoded

    @cached_property
    def shared(self) -> int:
        """How many tokens the two prompts start with in common, and with the same edits."""
        return count_shared(self.prompt("clean"), self.prompt("corrupted"))

    @property
    def answers_and_foils(self) -> tuple[list[Prompt], list[Prompt]]:
        """The tokens of each answer, and of each foil."""
        return self._answers.answers_and_foils

    @property
    def has_overlap(self) -> bool:
        """Whether an answer's tokens start a foil's, or the reverse, as " swim" does " swims"."""
        return self._answers.has_overlap

    def continuations(self, field: str) -> list[Prompt]:
        """The tokens of each text in the pair's "answer" or "foil"."""
        return self._answers.continuations(field)

    def next_token(self, text: str) -> int:
        """The one token that spells `text` after the clean prompt."""
        return self._answers.next_token(text)

    def splits_last_word(self, one: Prompt, other: Prompt) -> bool:
        """Whether one text's tokens start the other's, which goes on with no space between."""
        return splits_last_word(self._encoder, one, other)

    def continued(self, side: Side, tokens: Prompt) -> Prompt:
        """What the model reads to predict each of `tokens` after that prompt.

        The last of them is only predicted, and so may be a negative number for a class of tokens.
        """
        prompt, context = self.prompt(side), self._encoder.context
        if context and len(prompt) + len(tokens) - 1 > context:
            text = self._encoder.decode(tuple(token for token in tokens if token >= 0))
            raise self.error(
                f"{text!r:.60} has {len(tokens)} tokens, which after the "
                f"{side} prompt's {len(prompt)} run past the {context} that the model reads. "
                "Shorten one of them."
            )
        return marked(self.positions(side), self._edits, self.sources, forced=tokens[:-1])

    def require_same_place(self, position: Position) -> None:
        """Raise unless the position means the same place in both prompts."""
        lengths = len(self.prompt("clean")), len(self.prompt("corrupted"))
        if is_an_index(position) and lengths[0] != lengths[1]:
            raise self.error(
                f"its prompts have {lengths[0]} and {lengths[1]} tokens, and at={position!r} needs "
                "equal lengths. Make them equal, or use a named position."
            )

    def indices(self, position: Position, side: Side) -> list[int]:
        """The tokens that an experiment at this position uses."""
        return self.positions(side).indices(position)

    def tokens_at(self, position: Position, side: Side) -> list[int]:
        """Every token of the word at a position."""
        return self.positions(side).tokens_at(position)

    def span_at(self, position: Position, side: Side) -> Span:
        """The characters of the tokens at a position."""
        tokens = self.tokens_at(position, side)
        return self.encoded(side).span_of(tokens[0], tokens[-1])

    def pieces_at(self, position: Position, side: Side) -> list[str]:
        """The text of each token of the word at a position, for reports."""
        prompt = self.encoded(side).tokens
        return self._encoder.pieces([prompt[index] for index in self.tokens_at(position, side)])

    def words(self, side: Side, start: int) -> list[tuple[str, list[int]]]:
        """The prompt's words with their tokens. What precedes the character `start` is one word."""
        return labelled_words(self.encoded(side), start)

    def spaced_words(self, side: Side) -> list[SpacedWord]:
        """The prompt's words as a reader meets them: the user's own, if the text was given so."""
        encoded, given = self.encoded(side), self.pair._facts.words
        # `dataclasses.replace` may have given the pair another text.
        spans_hold = all(encoded.text[slice(*astuple(w.span))] == w.text.strip() for w in given)
        if not (given and spans_hold and given[-1].span.end == len(encoded.text)):
            return words_of(encoded, self._encoder.markers)
        tokens = tokens_of_words(encoded, [word.span for word in given])
        both = list(zip(given, tokens, strict=True))
        if sharing := [word.text for word, its in both if shares_a_token(encoded, word.span, its)]:
            warn_about(
                [self],
                f'{len(sharing)} words, such as "{sharing[0]}", start within a token of the word'
                " before, and that token counts toward the earlier word. Join such words.",
            )
        return [SpacedWord(word.text, its) for word, its in both]

    def positions(self, side: Side) -> Positions:
        """What finds positions in that prompt."""
        if side not in self._positions:
            self._positions[side] = Positions(self.pair, side, self._encode, self.error)
        return self._positions[side]

    def _encode(self, side: Side) -> EncodedPrompt:
        if side not in self._encoded:
            text = getattr(self.meant, side)
            if text is None:
                raise self.error(
                    "it has no corrupted prompt, and this experiment needs one. "
                    "Add it, as corrupted=."
                )
            encoded = self._encoder.encode(text, self.is_chat(side))
            if problem := self._why_unreadable(encoded, side):
                raise self.error(problem)
            self._encoded[side] = encoded
        return self._encoded[side]

    def _why_unreadable(self, encoded: EncodedPrompt, side: Side) -> str | None:
        encoder, context = self._encoder, self._encoder.context
        if not encoded.own:
            return f"the {side} prompt has no tokens. Give it some words."
        if context and len(encoded.tokens) > context and not self._any_length:
            with_bos = " and a BOS" if encoded.own.start else ""
            return (
                f"the {side} prompt has {len(encoded.own)} tokens{with_bos}, and the model reads 1"
                f" to {context}. Shorten it: only surprisal, surprisal_by_word and divergence read"
                " in windows."
            )
        return encoder.why_not_embedded(encoded.tokens) or encoder.why_not_spelt(encoded)


def and_more_pairs(count: int) -> str:
    """What follows a message about one pair, if `count` others have the same fault."""
    return f" ({count} more pairs likewise.)" if count else ""


def warn_about(items: Sequence[EncodedPair], problem: str) -> None:
    """One warning, which names the first of the items, if there are any."""
    if items:
        more = and_more_pairs(len(items) - 1)
        warnings.warn(f"{items[0].subject}: {problem}{more}", CircuitWarning, stacklevel=2)
