"""A pair as one model reads it: its prompts, its answers and its positions, as tokens."""

import copy
import warnings
from collections.abc import Sequence
from functools import cached_property
from itertools import product

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.inputs.pairs import Answer, Pair, Side, Span, TokenId, each_of
from gps_metrics.data.inputs.spaces import is_a_word, why_spaces_are_unclear, with_spaces_mended
from gps_metrics.data.inputs.writing_systems import takes_a_space
from gps_metrics.data.sites import Position, Site
from gps_metrics.engine.model_edits import ModelEdit, with_edits
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.overlaps import overlap
from gps_metrics.engine.text.positions import Positions, count_shared, is_an_index
from gps_metrics.engine.text.tokens import Encoded, Encoder


class EncodedPair:
    """An item: a pair, under the `name` that measurements give it. Indices count an added BOS.

    `pair` is as the user gave it, and `meant` as it is read: with its stray spaces mended.
    """

    def __init__(
        self,
        name: str,
        pair: Pair,
        encoder: Encoder,
        edits: Sequence[ModelEdit] = (),
        any_length: bool = False,
    ) -> None:
        self._any_length = any_length
        self.name, self.pair, self._encoder, self._edits = name, pair, encoder, edits
        self._may_mend = encoder.joins_spaces and not pair.literal
        self.meant = with_spaces_mended(pair) if self._may_mend else pair
        self._encoded: dict[Side, Encoded] = {}
        self._positions: dict[Side, Positions] = {}
        self._prompts: dict[Side, Prompt] = {}
        self._continuations: dict[str, Prompt | None] = {}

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
            self._prompts[side] = with_edits(self._edits, self.positions(side))
        return self._prompts[side]

    def encoded(self, side: Side) -> Encoded:
        """That prompt's text, and its plain tokens."""
        return self.positions(side).encoded

    @cached_property
    def shared(self) -> int:
        """How many tokens the two prompts start with in common, and with the same edits."""
        return count_shared(self.prompt("clean"), self.prompt("corrupted"))

    @cached_property
    def answers_and_foils(self) -> tuple[list[Prompt], list[Prompt]]:
        """The tokens of each answer, and of each foil."""
        answers, foils = self.continuations("answer"), self.continuations("foil")
        for tokens in set(answers) & set(foils):
            noun, text = "token" if len(tokens) == 1 else "tokens", self._encoder.decode(tokens)
            raise self.error(f"answer and foil are both the {noun} {text!r}. Make them differ.")
        return answers, foils

    @cached_property
    def has_overlap(self) -> bool:
        """Whether an answer's tokens start a foil's, or the reverse, as " swim" does " swims".

        The shorter's probability then includes the longer's, unless each word is scored to its end.
        """
        overlapping = [each for each in product(*self.answers_and_foils) if overlap(*each)]
        for both in overlapping:
            shorter, longer = (self._encoder.continuing(each) for each in sorted(both, key=len))
            if not self._can_end_words(shorter) or overlap(*both, self._encoder.word_enders):
                raise self.error(
                    f"{longer!r} starts with {shorter!r}, which is therefore the more probable in"
                    " any model. Add to both what follows them."
                )
        return bool(overlapping)

    def splits_last_word(self, one: Prompt, other: Prompt) -> bool:
        """Whether one text's tokens start the other's, which goes on with no space between."""
        return (
            overlap(one, other)
            and self._can_end_words(self._encoder.decode(min(one, other, key=len)))
            and not overlap(one, other, self._encoder.word_starts)
        )

    def _can_end_words(self, text: str) -> bool:
        """Whether the token after that text shows that its last word has ended."""
        return self._encoder.joins_spaces and takes_a_space(text)

    def continuations(self, field: str) -> list[Prompt]:
        """The tokens of each text in the pair's "answer" or "foil"."""
        answers = getattr(self.meant, field)
        if self._unclear_spaces:
            raise self.error(self._unclear_spaces)
        if answers == ():
            raise self.error(
                f"it has no {field}. Give the text that follows as {field}= (a file's token ids "
                "need token_ids=True), or pass a metric= that needs none, such as surprisal_of."
            )
        return [self._continuation(answer, field) for answer in each_of(answers)]

    def next_token(self, text: str) -> int:
        """The one token that spells `text` after the clean prompt."""
        if self.meant.clean.endswith(" ") and is_a_word(text) and self._may_mend:
            raise self.error(
                f"its prompt ends in a space, which belongs to the word {text!r}. End it without,"
                " and start the word with one; or pass literal=True."
            )
        # A space that was moved from the prompt to its answers comes before this text too.
        lacks_space = self.meant.clean != self.pair.clean and not text.startswith(" ")
        tokens = self._continuation(f" {text}" if lacks_space else text, "text")
        if len(tokens) > 1:
            raise self.error(
                f"the text {text!r} is not one token for this model, which reads it as "
                f"{self._pieces(tokens)}. Choose a word that is, and mind its leading space."
            )
        return tokens[0]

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
        return with_edits(self._edits, self.positions(side), forced=tokens[:-1])

    @cached_property
    def _unclear_spaces(self) -> str | None:
        return why_spaces_are_unclear(self.meant)

    def _continuation(self, answer: Answer, role: str) -> Prompt:
        """The tokens that spell it after the clean prompt. Errors call it the `role`."""
        if isinstance(answer, TokenId):
            if answer.number >= self._encoder.vocabulary:
                raise self.error(
                    f"the {role} is token {answer.number}, and the model has "
                    f"{self._encoder.vocabulary}. Use the model that the ids were made for."
                )
            return (int(answer.number),)
        if not isinstance(answer, str):
            raise self.error(
                f"the {role} {answer!r} is not text. Pass it as a str, with any leading space, or "
                "as a TokenId."
            )
        if not answer:
            raise self.error(f"the {role} is empty. Give the text that follows the prompt.")
        if answer not in self._continuations:
            self._continuations[answer] = self._encoder.continuation(self.meant.clean, answer)
        if (tokens := self._continuations[answer]) is None:
            alone = self._encoder.tokenizer.encode(answer, add_special_tokens=False)
            raise self.error(
                f"this model's tokens cannot spell the {role} {answer!r} after the prompt; it "
                f"reads it as {self._pieces(alone)}. Reword it, and mind its leading space."
            )
        self._require_embedded(tokens)
        return tokens

    def _pieces(self, tokens: Prompt) -> list[str]:
        return [self._encoder.decode((token,)) for token in tokens]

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
        return self._pieces(tuple(prompt[index] for index in self.tokens_at(position, side)))

    def words(self, side: Side, start: int) -> list[tuple[str, list[int]]]:
        """The prompt's words with their tokens. What precedes the character `start` is one word."""
        encoded = self.encoded(side)
        earlier = [index for index in encoded.own if encoded.span_of(index, index).end <= start]
        labelled = [("(BOS)", [0])] if encoded.own.start else []
        labelled += [("(earlier text)", earlier)] if earlier else []
        for word in encoded.words_within(encoded.own[len(earlier) :]):
            label = encoded.word_text(word) or repr(encoded.text_of(word[0], word[-1]))
            labelled.append((label, list(word)))
        return labelled

    def positions(self, side: Side) -> Positions:
        """What finds positions in that prompt."""
        if side not in self._positions:
            self._positions[side] = Positions(self.pair, side, self._encode, self.error)
        return self._positions[side]

    def _encode(self, side: Side) -> Encoded:
        if side not in self._encoded:
            text, context = getattr(self.meant, side), self._encoder.context
            if text is None:
                raise self.error(
                    "it has no corrupted prompt, and this experiment needs one. "
                    "Add it, as corrupted=."
                )
            encoded = self._encoder.encode(text, self.is_chat(side))
            if not encoded.own:
                raise self.error(f"the {side} prompt has no tokens. Give it some words.")
            if context and len(encoded.tokens) > context and not self._any_length:
                with_bos = " and a BOS" * encoded.own.start
                raise self.error(
                    f"the {side} prompt has {len(encoded.own)} tokens{with_bos}, and the model"
                    f" reads 1 to {context}. Shorten it: only surprisal and surprisal_by_word read"
                    " in windows."
                )
            self._require_embedded(encoded.tokens)
            self._require_known(encoded)
            self._encoded[side] = encoded
        return self._encoded[side]

    def _require_known(self, encoded: Encoded) -> None:
        tokenizer = self._encoder.tokenizer
        unknown = tokenizer.unk_token_id
        texts = (encoded.text_of(i, i).strip() for i in encoded.own if encoded.tokens[i] == unknown)
        for text in (text for text in texts if text != tokenizer.unk_token):
            raise self.error(
                f"the tokenizer has no token for {text!r}, so the model cannot read it. Reword the"
                f" prompt, or write {tokenizer.unk_token} there."
            )

    def _require_embedded(self, tokens: Prompt) -> None:
        if (token := max(tokens)) >= self._encoder.vocabulary:
            raise self.error(
                f"the token {self._encoder.decode((token,))!r} is number {token}, and the model has"
                f" embeddings for {self._encoder.vocabulary}. Use the tokenizer that the model was"
                " trained with."
            )


def and_more_pairs(count: int) -> str:
    """What follows a message about one pair, if `count` others have the same fault."""
    return f" ({count} more pairs likewise.)" if count else ""


def warn_about(items: Sequence[EncodedPair], problem: str) -> None:
    """One warning, which names the first of the items, if there are any."""
    if items:
        more = and_more_pairs(len(items) - 1)
        warnings.warn(f"{items[0].subject}: {problem}{more}", CircuitWarning, stacklevel=2)
