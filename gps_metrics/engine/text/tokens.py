"""From text to tokens."""

import copy
import hashlib
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, cycle, groupby, islice
from typing import Any

import numpy as np
import regex

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Span
from gps_metrics.data.inputs.writing_systems import WORD, takes_a_space
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.chat_format import ChatFormat

_SAMPLE_TEXT = "The old man saw three boats, and she counted more on a lake."
# What a chat model's tokenizer still has of its pretraining, where its end token is a turn's.
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_ENDER = regex.compile(r"(?!['\u2019]\p{Letter})[\s\p{Punctuation}]")
_MARKER = re.compile(r"<.+>|\[.+\]")


@dataclass(frozen=True, eq=False)
class Encoded:
    """A prompt's text and tokens. Token indices count an added BOS."""

    text: str
    tokens: Prompt
    # The start and end in `text` of each token but an added BOS. As tuples they would take ten
    # times the memory, which shows with long prompts.
    offsets: np.ndarray
    starts_with_bos: bool = False  # an added one, or the text's own

    @property
    def own(self) -> range:
        """The indices of the tokens that spell the text."""
        return range(len(self.tokens) - len(self.offsets), len(self.tokens))

    @property
    def after_bos(self) -> range:
        """The indices of all its tokens but a BOS, unless that is the only one."""
        return range(int(self.starts_with_bos and len(self.tokens) > 1), len(self.tokens))

    @cached_property
    def starts(self) -> list[bytes]:
        """For each token, a digest of the tokens up to and including it."""
        digest, digests = hashlib.sha256(), []
        for token in self.tokens:
            digest.update(token.to_bytes(4))
            digests.append(digest.digest()[:8])
        return digests

    def span_of(self, first: int, last: int) -> Span:
        """The characters of the tokens from `first` through `last`."""
        added = self.own.start
        return Span(int(self.offsets[first - added, 0]), int(self.offsets[last - added, 1]))

    def text_of(self, first: int, last: int) -> str:
        """The characters of the tokens from `first` through `last`, as text."""
        span = self.span_of(first, last)
        return self.text[span.start : span.end]

    @cached_property
    def words(self) -> list[range]:
        """The token indices of each word. A punctuation mark counts as one."""
        spans = [word.span() for word in WORD.finditer(self.text)]
        start_of_word = {at: start for start, end in spans for at in range(start, end)}

        def word_of(index: int) -> int:
            last_character = self.span_of(index, index).end - 1
            return start_of_word.get(last_character, last_character)

        groups = [list(indices) for _, indices in groupby(self.own, word_of)]
        return [range(indices[0], indices[-1] + 1) for indices in groups]

    def words_within(self, tokens: range) -> list[range]:
        """`words`, cut down to those tokens."""
        parts = (range(max(w.start, tokens.start), min(w.stop, tokens.stop)) for w in self.words)
        return list(filter(None, parts))

    def word_text(self, word: range) -> str:
        """The text of those tokens, without the space around it."""
        return self.text_of(word[0], word[-1]).strip()

    def is_a_space(self, index: int) -> bool:
        """Whether that token is a space and no more. Some tokenizers give it no characters."""
        return self.text_of(index, index) in ("", " ")

    def ends_a_word(self, index: int) -> bool:
        """Whether a space could follow that token, and no letter or digit does."""
        end = self.span_of(index, index).end
        following = self.text[end : end + 1]
        goes_on = bool(following) and unicodedata.category(following)[0] in "LNM"
        is_in_a_character = index + 1 in self.own and self.span_of(index + 1, index + 1).start < end
        return end > 0 and takes_a_space(self.text[end - 1]) and not (goes_on or is_in_a_character)

    def touching(self, span: Span) -> list[int]:
        """The indices of the tokens that have a character in the span."""
        starts, ends = self.offsets.T
        (numbers,) = np.nonzero((starts < span.end) & (ends > span.start))
        return (numbers + self.own.start).tolist()


def require_vocabulary(tokenizer: Any, name: str) -> None:
    """For a folder without tokenizer files, transformers makes one of the special tokens alone."""
    special = {token for token in tokenizer.all_special_ids if token < tokenizer.vocab_size}
    if tokenizer.vocab_size - len(special) < 2:
        raise CircuitError(
            f"{name}: it has no tokenizer files. Save the tokenizer beside the weights."
        )


class Encoder:
    """A tokenizer, for a model that reads `context` tokens at most, and embeds `vocabulary`.

    `bos` says whether prompts get a BOS token; None leaves that to the tokenizer.
    """

    def __init__(
        self, tokenizer: Any, bos: bool | None, context: int | None, vocabulary: float = math.inf
    ) -> None:
        self.tokenizer, self.context, self.vocabulary = tokenizer, context, vocabulary
        # Each token's number is kept once. Thousands of long prompts would hold millions of copies.
        self._one_int_for: dict[int, int] = {}
        self._chat: tuple[object, ChatFormat] | None = None
        if not getattr(tokenizer, "is_fast", False):
            raise CircuitError(
                "The tokenizer gives no character offsets. Use one with a tokenizer.json."
            )
        bos_token = tokenizer.bos_token_id
        if bos and bos_token is None:
            raise CircuitError("bos=True, but the tokenizer has no BOS token. Leave bos out.")
        self.bos: bool = tokenizer.encode("a")[:1] == [bos_token] if bos is None else bos
        self.is_bos_chosen = bos is not None
        # The token that goes before each prompt, if `bos`; and whether only a measure asked for it.
        self._bos_token, self.is_bos_for_measure = bos_token, False

    def after_document_start(self) -> "Encoder":
        """One that puts before each prompt the token that starts a document.

        That is the BOS, or the end of text where there is none or it marks a chat's turns.
        """
        tokenizer, in_a_chat = self.tokenizer, self.encode(self.chat.question).tokens[1:]
        added = tokenizer.get_added_vocab()
        own = [t for t in (tokenizer.bos_token_id, tokenizer.eos_token_id) if t not in in_a_chat]
        candidates = [*own, *map(added.get, _ENDS_OF_TEXT)]
        usable = [token for token in candidates if token is not None and token < self.vocabulary]
        if not usable:
            raise CircuitError(
                "The tokenizer has no token that starts a document, so a text's first token has no"
                " surprisal. To leave it out, pass bos=False or --circuit-bos=no."
            )
        other = copy.copy(self)
        other.bos, other._bos_token, other.is_bos_for_measure = True, usable[0], True
        return other

    @property
    def bos_text(self) -> str:
        """How its BOS is spelt."""
        return self.decode((self._bos_token,))

    def encode(self, text: str, is_chat: bool = False) -> Encoded:
        """The text's tokens, after one BOS if prompts get one. A chat has only its template's."""
        split = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = tuple(self._one_int_for.setdefault(token, token) for token in split["input_ids"])
        bos = (self._bos_token,)
        if self.bos and tokens[:1] != bos and not (is_chat or self.chat.opens(text)):
            tokens = bos + tokens
        offsets = np.array(split["offset_mapping"], dtype=np.int32).reshape(-1, 2)
        return Encoded(text, tokens, offsets, starts_with_bos=tokens[:1] == bos)

    def decode(self, tokens: Prompt) -> str:
        """The text that the tokens spell, exactly."""
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def continuing(self, tokens: Sequence[int]) -> str:
        """The text that they add to another. At a text's start, SentencePiece drops a space."""
        before = self.encode("a").tokens[-1:]
        return self.decode((*before, *tokens)).removeprefix(self.decode(before))

    def next_token(self, prompt: str, text: str) -> int | None:
        """The one token that spells `text` after `prompt`, whose own tokens stay as they are."""
        # After the prompt, digits may merge with its last ones; alone, a SentencePiece answer gains
        # a space. So look in several contexts, and accept only a token that reads as `text`.
        prompt_tokens = self.encode(prompt).tokens
        wanted = self.decode(prompt_tokens) + text
        for before in (prompt, "\n", ""):
            candidate = self.encode(before + text).tokens[-1:]
            if candidate and self.decode(prompt_tokens + candidate) == wanted:
                return candidate[0]
        return None

    def continuation(self, prompt: str, text: str) -> Prompt | None:
        """The tokens that spell `text` after `prompt`, whose own tokens stay as they are."""
        if (token := self.next_token(prompt, text)) is not None:
            return (token,)
        prompt_tokens = self.encode(prompt).tokens
        wanted = self.decode(prompt_tokens) + text
        for before in (prompt, "\n", ""):
            n_before = len(self.encode(before).tokens)
            candidate = self.encode(before + text).tokens[n_before:]
            if candidate and self.decode(prompt_tokens + candidate) == wanted:
                return candidate
        return None

    @property
    def chat(self) -> ChatFormat:
        """That of the tokenizer's template, which a user may set at any time."""
        template = self.tokenizer.chat_template
        if self._chat is None or self._chat[0] is not template:
            self._chat = template, ChatFormat(self.tokenizer)
        return self._chat[1]

    @property
    def ends_of_turns(self) -> list[int]:
        """The markers with which the chat template ends the model's turn."""
        after = (self.encode(text, is_chat=True).tokens for text in self.chat.after_answers)
        return [tokens[0] for tokens in after if tokens and tokens[0] in self.markers]

    @cached_property
    def joins_spaces(self) -> bool:
        """Whether a space goes into the token of the word after it."""
        return len(self.encode("a a").tokens) == len(self.encode("a").tokens) + 1

    @cached_property
    def word_starts(self) -> frozenset[int]:
        """The tokens that start with a space."""
        return frozenset(token for token, text in self._texts.items() if text[0] == " ")

    @cached_property
    def word_enders(self) -> frozenset[int]:
        """The tokens that start with white space or punctuation, and so continue no word.

        One such as "'s" does continue it.
        """
        return frozenset(token for token, text in self._texts.items() if _ENDER.match(text))

    @cached_property
    def markers(self) -> frozenset[int]:
        """The tokens that mark a turn, a thought or the end of a text, and are in no word."""
        added = self.tokenizer.added_tokens_decoder.items()
        marking = {token for token, its in added if its.special or _MARKER.fullmatch(its.content)}
        # An unknown token stands for a word's text, unless it is the end token too, as in GPT-2.
        return frozenset(marking - ({self.tokenizer.unk_token_id} - {self.tokenizer.eos_token_id}))

    @cached_property
    def _texts(self) -> dict[int, str]:
        """Of each token that has one."""
        # After another token, since SentencePiece drops the space at the start of a text.
        before = self.encode("a").tokens[-1]
        tokens = range(int(min(len(self.tokenizer), self.vocabulary)))
        decode = self.tokenizer.backend_tokenizer.decode_batch
        (start,), texts = decode([[before]]), decode([[before, token] for token in tokens])
        added = {t: text[len(start) :] for t, text in enumerate(texts) if text.startswith(start)}
        return {token: text for token, text in added.items() if text}

    def sample(self, length: int) -> Prompt:
        """A prompt of tokens that differ, to try a model on: English, if the tokenizer reads it."""
        unknown, special = self.tokenizer.unk_token_id, set(self.tokenizer.all_special_ids)
        english = [token for token in self.encode(_SAMPLE_TEXT).tokens if token != unknown]
        others = [token for token in range(length + len(special)) if token not in special]
        embedded = dict.fromkeys(t for t in chain(english, others) if t < self.vocabulary)
        return tuple(islice(cycle(embedded), length))
