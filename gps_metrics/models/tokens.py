"""From a pair's text to tokens: its prompts, its answers and its positions."""

import copy
import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from numbers import Integral
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.pairs import RESERVED_POSITIONS, Pair, Side, Span, find_word
from gps_metrics.data.sites import Position
from gps_metrics.models.engine import Prompt


@dataclass(frozen=True)
class Encoded:
    """A prompt's tokens. `spans` covers its own ones, which follow any added BOS."""

    tokens: Prompt
    spans: list[tuple[int, int]]

    @property
    def added(self) -> int:
        return len(self.tokens) - len(self.spans)


def require_vocabulary(tokenizer: Any, name: str) -> None:
    """For a folder without tokenizer files, transformers makes a tokenizer of the special tokens alone."""
    special = {token for token in tokenizer.all_special_ids if token < tokenizer.vocab_size}
    if tokenizer.vocab_size - len(special) < 2:
        raise CircuitError(f"{name}: it has no tokenizer files. Save the tokenizer beside the weights.")


class Encoder:
    """`context` is the most tokens that the model reads, and `vocabulary` the number that it has embeddings for."""

    def __init__(self, tokenizer: Any, bos: bool | None, context: int | None, vocabulary: float = math.inf) -> None:
        self.tokenizer, self.context, self.vocabulary = tokenizer, context, vocabulary
        if not getattr(tokenizer, "is_fast", False):
            raise CircuitError("The tokenizer gives no character offsets. Use one with a tokenizer.json.")
        bos_token = tokenizer.bos_token_id
        if bos and bos_token is None:
            raise CircuitError("bos=True, but the tokenizer has no BOS token. Leave bos out.")
        self.bos: bool = tokenizer.encode("a")[:1] == [bos_token] if bos is None else bos

    def encode(self, text: str) -> Encoded:
        own = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        tokens, bos = tuple(own["input_ids"]), (self.tokenizer.bos_token_id,)
        return Encoded(bos + tokens if self.bos and tokens[:1] != bos else tokens, own["offset_mapping"])

    def next_token(self, prompt: str, text: str) -> int | None:
        """The one token that spells `text` after `prompt`, whose own tokens stay as they are."""
        # After the prompt, digits may merge with its last ones; alone, a SentencePiece answer gains a
        # space. So look in several contexts, and accept only a token that reads as `text`.
        own = self.encode(prompt).tokens
        wanted = self.decode(own) + text
        for before in (prompt, "\n", ""):
            candidate = self.encode(before + text).tokens[-1:]
            if candidate and self.decode(own + candidate) == wanted:
                return candidate[0]
        return None

    def decode(self, tokens: Prompt) -> str:
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def is_by_index(position: Position) -> bool:
    """An index, or "all", means the same place in two prompts only if they are equally long."""
    return position == "all" or not isinstance(position, str)


class Item:
    """A pair as one model reads it. Token indices here count an added BOS."""

    def __init__(self, name: str, pair: Pair, encoder: Encoder) -> None:
        self.name, self.pair, self._encoder = name, pair, encoder
        self._encoded: dict[Side, Encoded] = {}
        self._next_tokens: dict[str, int | None] = {}
        self._donor: tuple[Item, Side] | None = None

    def against(self, donor: "Item", side: Side) -> "Item":
        """This item with another's prompt, and that prompt's positions, in place of its corrupted one."""
        item = copy.copy(self)
        item._encoded, item._donor = {"corrupted": donor._encode(side)}, (donor, side)
        return item

    @property
    def subject(self) -> str:
        """How messages name it."""
        return self.pair._origin or f'Pair "{self.name}"'

    def error(self, problem: str) -> CircuitError:
        return CircuitError(f"{self.subject}: {problem}")

    def _require_embedded(self, tokens: Prompt) -> None:
        if (token := max(tokens)) >= self._encoder.vocabulary:
            raise self.error(
                f"the token {self._encoder.decode((token,))!r} is number {token}, and the model has embeddings for "
                f"{self._encoder.vocabulary}. Use the tokenizer that the model was trained with."
            )

    def unknown_text(self, side: Side) -> str | None:
        """The first part of the prompt that the tokenizer has no token for."""
        encoded, tokenizer = self._encode(side), self._encoder.tokenizer
        prompt, unknown = getattr(self.pair, side), tokenizer.unk_token_id
        own = zip(encoded.tokens[encoded.added :], encoded.spans, strict=True)
        texts = [prompt[start:end].strip() for token, (start, end) in own if token == unknown]
        return next((text for text in texts if text != tokenizer.unk_token), None)

    def _encode(self, side: Side) -> Encoded:
        if side not in self._encoded:
            text, context = getattr(self.pair, side), self._encoder.context
            if text is None:
                raise self.error("it has no corrupted prompt, and this experiment needs one. Add it, as corrupted=.")
            encoded = self._encoder.encode(text)
            if not encoded.spans or (context and len(encoded.tokens) > context):
                raise self.error(
                    f"the {side} prompt has {len(encoded.spans)} tokens, and the model reads 1 to {context}. "
                    "Change its length."
                )
            self._require_embedded(encoded.tokens)
            self._encoded[side] = encoded
        return self._encoded[side]

    def prompt(self, side: Side) -> Prompt:
        return self._encode(side).tokens

    @cached_property
    def answer_tokens(self) -> tuple[list[int], list[int]]:
        """The tokens of the answers, and of the foils."""
        answers, foils = self.tokens_of("answer"), self.tokens_of("foil")
        for token in set(answers) & set(foils):
            text = self._encoder.decode((token,))
            raise self.error(f"answer and foil are both the token {text!r}. Make them differ.")
        return answers, foils

    def tokens_of(self, field: str) -> list[int]:
        texts = getattr(self.pair, field)
        if not texts:
            raise self.error(f"it has no {field}. Give the next token as {field}=, or pass a metric= that needs none.")
        return [self.next_token(text, field) for text in ([texts] if isinstance(texts, str) else texts)]

    def next_token(self, text: str, role: str = "text") -> int:
        if not isinstance(text, str):
            raise self.error(f"the {role} {text!r} is not text. Pass it as a str, with any leading space.")
        if text not in self._next_tokens:
            self._next_tokens[text] = self._encoder.next_token(self.pair.clean, text)
        if (token := self._next_tokens[text]) is None:
            pieces = self._encoder.tokenizer.encode(text, add_special_tokens=False)
            raise self.error(
                f"the {role} {text!r} is not one token for this model, which reads it as "
                f"{[self._encoder.decode((piece,)) for piece in pieces]}. "
                "Choose a word that is, and mind its leading space."
            )
        self._require_embedded((token,))
        return token

    @cached_property
    def shared(self) -> int:
        """How many tokens the two prompts start with in common."""
        same = [a == b for a, b in zip(self.prompt("clean"), self.prompt("corrupted"), strict=False)]
        return [*same, False].index(False)

    def require_aligned(self, position: Position) -> None:
        lengths = len(self.prompt("clean")), len(self.prompt("corrupted"))
        if is_by_index(position) and lengths[0] != lengths[1]:
            raise self.error(
                f"its prompts have {lengths[0]} and {lengths[1]} tokens, and at={position!r} needs equal "
                "lengths. Make them equal, or use a named position."
            )

    def indices(self, position: Position, side: Side) -> list[int]:
        encoded = self._encode(side)
        if position == "all":
            return list(range(encoded.added, len(encoded.tokens)))
        return self.tokens_at(position, side)[-1:]

    def tokens_at(self, position: Position, side: Side) -> list[int]:
        """Every token of the word at a position. Experiments use the last."""
        encoded = self._encode(side)
        if position == "last":
            return [len(encoded.tokens) - 1]
        donor = self._donor if side == "corrupted" else None
        if donor and (position == "first_difference" or position in donor[0].pair.positions):
            return donor[0].tokens_at(position, donor[1])
        if position == "first_difference":
            if self.shared == min(len(self.prompt("clean")), len(self.prompt("corrupted"))):
                raise self.error("no token differs between its prompts. Use another position.")
            return [self.shared]
        if isinstance(position, str) and position not in self.pair.positions:
            if offset := re.fullmatch(r"(.+?) *([+-]) *(\d+)", position):
                index = self.tokens_at(offset[1], side)[-1] + int(offset[2] + offset[3])
                if not encoded.added <= index < len(encoded.tokens):
                    raise self.error(f'"{position}" is outside the {side} prompt. Use a smaller offset.')
                return [index]
            names = ", ".join([*self.pair.positions, *RESERVED_POSITIONS])
            raise self.error(f'it has no position "{position}". Use a token index or one of: {names}.')
        place = self.pair.place(position, side) if isinstance(position, str) else position
        if isinstance(place, str):
            try:
                place = find_word(place, getattr(self.pair, side))
            except CircuitError as error:
                raise self.error(f'{error} Give "{position}" as a Span or a token index.') from None
        count = len(encoded.spans)
        if isinstance(position, str) and (counted := self.pair._counted_in.get(position, count)) != count:
            raise self.error(
                f'"{position}" was counted in a prompt of {counted} tokens, by the file\'s "seq_labels", and this '
                f'model reads {count}. Use the model that the file was made for, or give words in "word_idxs".'
            )
        if isinstance(place, Span):
            own = [i for i, (start, end) in enumerate(encoded.spans) if start < place.end and end > place.start]
        else:
            own = [place % count] if isinstance(place, Integral) and -count <= place < count else []
        if not own:
            raise self.error(f"{place!r} is outside the {side} prompt's {count} tokens. Correct the position.")
        return [encoded.added + index for index in own]

    def span_at(self, position: Position, side: Side) -> Span:
        """The characters of the tokens at a position."""
        encoded = self._encode(side)
        spans = [encoded.spans[index - encoded.added] for index in self.tokens_at(position, side)]
        return Span(spans[0][0], spans[-1][1])

    def pieces_at(self, position: Position, side: Side) -> list[str]:
        """The text of each token of the word at a position, for reports."""
        return [self._encoder.decode((self.prompt(side)[i],)) for i in self.tokens_at(position, side)]

    def words(self, side: Side, start: int) -> list[tuple[str, list[int]]]:
        """The prompt's words with their tokens, for reports. What precedes the character `start` is one word."""
        encoded, text = self._encode(side), getattr(self.pair, side)
        word_at = {at: word.start() for word in re.finditer(r"\w+", text) for at in range(*word.span())}

        def word_of(token: int) -> int:
            last = encoded.spans[token][1] - 1
            return -1 if last < start else word_at.get(last, last)

        found = [("(BOS)", [0])] if encoded.added else []
        for word, group in groupby(range(len(encoded.spans)), word_of):
            own = list(group)
            spelt = text[encoded.spans[own[0]][0] : encoded.spans[own[-1]][1]]
            label = "(earlier text)" if word < 0 else spelt.strip() or repr(spelt)
            found.append((label, [encoded.added + token for token in own]))
        return found
