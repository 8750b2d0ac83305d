"""From text to tokens and back, and what a tokenizer's vocabulary holds."""

import copy
import math
import re
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, cycle, islice
from typing import Any

import numpy as np
import regex

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.chat_format import ChatFormat
from gps_metrics.engine.text.prompts import EncodedPrompt

_SAMPLE_TEXT = "The old man saw three boats, and she counted more on a lake."
# What a chat model's tokenizer still has of its pretraining, where its end token is a turn's.
_ENDS_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")
_ENDER = regex.compile(r"(?!['\u2019]\p{Letter})[\s\p{Punctuation}]")
_MARKER = re.compile(r"<.+>|\[.+\]")


def require_vocabulary(tokenizer: Any, name: str) -> None:
    """For a folder without tokenizer files, transformers makes one of the special tokens alone."""
    special = {token for token in tokenizer.all_special_ids if token < tokenizer.vocab_size}
    if tokenizer.vocab_size - len(special) < 2:
        raise CircuitError(
            f"{name}: it has no tokenizer files. Save the tokenizer beside the weights; a Trainer"
            " does if it is given processing_class=tokenizer."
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
        # Of a copy: the one that reads the vocabulary for it, which is slow.
        self._original: Encoder | None = None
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
        other._original = self._original or self
        other.bos, other._bos_token, other.is_bos_for_measure = True, usable[0], True
        return other

    @property
    def bos_text(self) -> str:
        """How its BOS is spelt."""
        return self.decode((self._bos_token,))

    def encode(self, text: str, is_chat: bool = False) -> EncodedPrompt:
        """The text's tokens, after one BOS if prompts get one. A chat has only its template's."""
        split = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        tokens = tuple(self._one_int_for.setdefault(token, token) for token in split["input_ids"])
        bos = (self._bos_token,)
        if self.bos and tokens[:1] != bos and not (is_chat or self.chat.opens(text)):
            tokens = bos + tokens
        offsets = np.array(split["offset_mapping"], dtype=np.int32).reshape(-1, 2)
        return EncodedPrompt(text, tokens, offsets, starts_with_bos=tokens[:1] == bos)

    def decode(self, tokens: Prompt) -> str:
        """The text that the tokens spell, exactly."""
        return str(self.tokenizer.decode(tokens, clean_up_tokenization_spaces=False))

    def continuing(self, tokens: Sequence[int]) -> str:
        """The text that they add to another. At a text's start, SentencePiece drops a space."""
        before = self.encode("a").tokens[-1:]
        return self.decode((*before, *tokens)).removeprefix(self.decode(before))

    def pieces(self, tokens: Sequence[int]) -> list[str]:
        """The text of each token."""
        return [self.decode((token,)) for token in tokens]

    def continuation(self, prompt: str, text: str) -> Prompt | None:
        """The tokens that spell `text` after `prompt`, whose own tokens stay as they are."""
        # After the prompt, digits may merge with its last ones; alone, a SentencePiece answer gains
        # a space. So look in several contexts, and accept only tokens that read as `text`.
        contexts = prompt, "\n", ""
        one_token = (self.encode(before + text).tokens[-1:] for before in contexts)
        several = (
            self.encode(before + text).tokens[len(self.encode(before).tokens) :]
            for before in contexts
        )
        prompt_tokens = self.encode(prompt).tokens
        wanted = self.decode(prompt_tokens) + text
        for candidate in chain(one_token, several):
            if candidate and self.decode(prompt_tokens + candidate) == wanted:
                return candidate
        return None

    def why_not_embedded(self, tokens: Prompt) -> str | None:
        """The error's text, if the model has no embedding for one of the tokens."""
        if (token := max(tokens)) < self.vocabulary:
            return None
        return (
            f"the token {self.decode((token,))!r} is number {token}, and the model has embeddings"
            f" for {self.vocabulary}. Use the tokenizer that the model was trained with."
        )

    def why_not_spelt(self, encoded: EncodedPrompt) -> str | None:
        """The error's text, if the unknown token stands in for some of a prompt's text."""
        unknown = self.tokenizer.unk_token_id
        for index in encoded.own:
            if encoded.tokens[index] != unknown:
                continue
            text, spelling = encoded.text_of(index, index).strip(), self.tokenizer.unk_token
            if text != spelling:
                return (
                    f"the tokenizer has no token for {text!r}, so the model cannot read it. Reword"
                    f" the prompt, or write {spelling} there."
                )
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
    def vocabulary_hash(self) -> int:
        """Of each token with its number. Reading those takes longer than a few prompts' pass."""
        return hash(frozenset(self.tokenizer.get_vocab().items()))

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
        if self._original:
            return self._original._texts
        # After another token, since SentencePiece drops the space at the start of a text.
        before = self.encode("a").tokens[-1]
        tokens = range(int(min(len(self.tokenizer), self.vocabulary)))
        decode = self.tokenizer.backend_tokenizer.decode_batch
        # Tuples, since so many lists would set off a full garbage collection.
        (start,), texts = decode([[before]]), decode([(before, token) for token in tokens])
        added = {t: text[len(start) :] for t, text in enumerate(texts) if text.startswith(start)}
        return {token: text for token, text in added.items() if text}

    def sample(self, length: int) -> Prompt:
        """A prompt of tokens that differ, to try a model on: English, if the tokenizer reads it."""
        unknown, special = self.tokenizer.unk_token_id, set(self.tokenizer.all_special_ids)
        english = [token for token in self.encode(_SAMPLE_TEXT).tokens if token != unknown]
        others = [token for token in range(length + len(special)) if token not in special]
        embedded = dict.fromkeys(t for t in chain(english, others) if t < self.vocabulary)
        return tuple(islice(cycle(embedded), length))
