"""A pair as one model reads it: its prompts, its answers and its positions, as tokens."""

import copy
from functools import cached_property
from itertools import groupby

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Answer, Pair, Side, Span, TokenId, each_of
from gps_metrics.data.inputs.writing_systems import WORD
from gps_metrics.data.sites import Position
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.positions import Positions, count_shared, is_by_index
from gps_metrics.engine.text.tokens import Encoded, Encoder


class Item:
    """A pair under the `name` that measurements give it. Token indices count an added BOS."""

    def __init__(self, name: str, pair: Pair, encoder: Encoder) -> None:
        self.name, self.pair, self._encoder = name, pair, encoder
        self._encoded: dict[Side, Encoded] = {}
        self._found: dict[tuple[Position, Side], list[int]] = {}
        self._continuations: dict[str, Prompt | None] = {}
        # Where a prompt is another item's, that item and its side.
        self._borrowed: dict[Side, tuple[Item, Side]] = {}

    def against(self, donor: "Item", side: Side) -> "Item":
        """This item with another's prompt, and its positions, in place of its corrupted one."""
        item = copy.copy(self)
        item._encoded, item._found = {"corrupted": donor._encode(side)}, {}
        item._borrowed = {"clean": (self, "clean"), "corrupted": (donor, side)}
        return item

    @property
    def subject(self) -> str:
        """How messages name it."""
        return self.pair._origin or f'Pair "{self.name}"'

    def error(self, problem: str) -> CircuitError:
        """An error that names the pair, and then the problem."""
        return CircuitError(f"{self.subject}: {problem}")

    def prompt(self, side: Side) -> Prompt:
        """The tokens of its clean or its corrupted prompt."""
        return self._encode(side).tokens

    def text(self, side: Side) -> str:
        """That prompt as it is written."""
        return self._encode(side).text

    @cached_property
    def shared(self) -> int:
        """How many tokens the two prompts start with in common."""
        return count_shared(self.prompt("clean"), self.prompt("corrupted"))

    def unknown_text(self, side: Side) -> str | None:
        """The first part of the prompt that the tokenizer has no token for."""
        encoded, tokenizer = self._encode(side), self._encoder.tokenizer
        unknown = tokenizer.unk_token_id
        texts = (encoded.text_of(i, i).strip() for i in encoded.own if encoded.tokens[i] == unknown)
        return next((text for text in texts if text != tokenizer.unk_token), None)

    @cached_property
    def answers_and_foils(self) -> tuple[list[Prompt], list[Prompt]]:
        """The tokens of each answer, and of each foil."""
        answers, foils = self.continuations("answer"), self.continuations("foil")
        for tokens in set(answers) & set(foils):
            noun, text = "token" if len(tokens) == 1 else "tokens", self._encoder.decode(tokens)
            raise self.error(f"answer and foil are both the {noun} {text!r}. Make them differ.")
        return answers, foils

    def continuations(self, field: str) -> list[Prompt]:
        """The tokens of each text in the pair's "answer" or "foil"."""
        answers = getattr(self.pair, field)
        if answers == ():
            raise self.error(
                f"it has no {field}. Give the text that follows as {field}= (a file's token ids "
                "need token_ids=True), or pass a metric= that needs none, such as surprisal_of."
            )
        return [self._continuation(answer, field) for answer in each_of(answers)]

    def next_token(self, text: str) -> int:
        """The one token that spells `text` after the clean prompt."""
        tokens = self._continuation(text, "text")
        if len(tokens) > 1:
            raise self.error(
                f"the text {text!r} is not one token for this model, which reads it as "
                f"{self._pieces(tokens)}. Choose a word that is, and mind its leading space."
            )
        return tokens[0]

    def continued(self, side: Side, tokens: Prompt) -> Prompt:
        """What the model reads to predict each of `tokens` after that prompt."""
        prompt, context = self.prompt(side), self._encoder.context
        if context and len(prompt) + len(tokens) - 1 > context:
            raise self.error(
                f"{self._encoder.decode(tokens)!r:.60} has {len(tokens)} tokens, which after the "
                f"{side} prompt's {len(prompt)} run past the {context} that the model reads. "
                "Shorten one of them."
            )
        return prompt + tokens[:-1]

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
            self._continuations[answer] = self._encoder.continuation(self.pair.clean, answer)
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

    def require_aligned(self, position: Position) -> None:
        """Raise unless the position means the same place in both prompts."""
        lengths = len(self.prompt("clean")), len(self.prompt("corrupted"))
        if is_by_index(position) and lengths[0] != lengths[1]:
            raise self.error(
                f"its prompts have {lengths[0]} and {lengths[1]} tokens, and at={position!r} needs "
                "equal lengths. Make them equal, or use a named position; or, for a circuit, "
                'ablate it to="mean".'
            )

    def indices(self, position: Position, side: Side) -> list[int]:
        """The tokens that an experiment at this position uses: a word's last, or else "all"."""
        if position == "all":
            return list(self._encode(side).own)
        return self.tokens_at(position, side)[-1:]

    def tokens_at(self, position: Position, side: Side) -> list[int]:
        """Every token of the word at a position."""
        if (position, side) not in self._found:
            self._found[position, side] = self.positions(side).tokens_at(position)
        return self._found[position, side]

    def span_at(self, position: Position, side: Side) -> Span:
        """The characters of the tokens at a position."""
        tokens = self.tokens_at(position, side)
        return self._encode(side).span_of(tokens[0], tokens[-1])

    def pieces_at(self, position: Position, side: Side) -> list[str]:
        """The text of each token of the word at a position, for reports."""
        prompt = self.prompt(side)
        return [self._encoder.decode((prompt[i],)) for i in self.tokens_at(position, side)]

    def words(self, side: Side, start: int) -> list[tuple[str, list[int]]]:
        """The prompt's words with their tokens. What precedes the character `start` is one word."""
        encoded = self._encode(side)
        words = WORD.finditer(encoded.text)
        start_of_word = {at: word.start() for word in words for at in range(*word.span())}

        def word_of(token: int) -> int | None:
            last = encoded.span_of(token, token).end - 1
            return None if last < start else start_of_word.get(last, last)

        found = [("(BOS)", [0])] if encoded.own.start else []
        for word, group in groupby(encoded.own, word_of):
            tokens = list(group)
            spelt = encoded.text_of(tokens[0], tokens[-1])
            label = "(earlier text)" if word is None else spelt.strip() or repr(spelt)
            found.append((label, tokens))
        return found

    def positions(self, side: Side) -> Positions:
        """What finds positions in that prompt, and knows its text."""
        owner, owners_side = self._borrowed.get(side, (self, side))
        return Positions(owner.pair, owners_side, owner._encode, owner.error)

    def _encode(self, side: Side) -> Encoded:
        if side not in self._encoded:
            text, context = getattr(self.pair, side), self._encoder.context
            if text is None:
                raise self.error(
                    "it has no corrupted prompt, and this experiment needs one. "
                    "Add it, as corrupted=."
                )
            encoded = self._encoder.encode(text)
            if not encoded.own or (context and len(encoded.tokens) > context):
                raise self.error(
                    f"the {side} prompt has {len(encoded.own)} tokens, and the model reads 1 to "
                    f"{context}. Change its length."
                )
            self._require_embedded(encoded.tokens)
            self._encoded[side] = encoded
        return self._encoded[side]

    def _require_embedded(self, tokens: Prompt) -> None:
        if (token := max(tokens)) >= self._encoder.vocabulary:
            raise self.error(
                f"the token {self._encoder.decode((token,))!r} is number {token}, and the model has"
                f" embeddings for {self._encoder.vocabulary}. Use the tokenizer that the model was"
                " trained with."
            )
