"""A pair's answers and foils as tokens, and what follows if one's tokens start another's."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import product

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Answer, Pair, TokenId, each_of
from gps_metrics.data.inputs.spaces import why_spaces_are_unclear
from gps_metrics.data.inputs.writing_systems import is_a_word, takes_a_space
from gps_metrics.engine.request import Prompt
from gps_metrics.engine.text.tokens import Encoder


class AnswerTokens:
    """Finds the tokens of what follows a pair's clean prompt.

    `meant` is the `pair` with its stray spaces mended, and `error` names it before a problem.
    """

    def __init__(
        self, pair: Pair, meant: Pair, encoder: Encoder, error: Callable[[str], CircuitError]
    ) -> None:
        self._pair, self._meant, self._encoder, self._error = pair, meant, encoder, error
        self._continuations: dict[str, Prompt | None] = {}

    @cached_property
    def answers_and_foils(self) -> tuple[list[Prompt], list[Prompt]]:
        """The tokens of each answer, and of each foil."""
        answers, foils = self.continuations("answer"), self.continuations("foil")
        for tokens in set(answers) & set(foils):
            noun, text = "token" if len(tokens) == 1 else "tokens", self._encoder.decode(tokens)
            raise self._error(f"answer and foil are both the {noun} {text!r}. Make them differ.")
        return answers, foils

    @cached_property
    def has_overlap(self) -> bool:
        """Whether an answer's tokens start a foil's, or the reverse, as " swim" does " swims".

        The shorter's probability then includes the longer's, unless each word is scored to its end.
        """
        overlapping = [each for each in product(*self.answers_and_foils) if overlap(*each)]
        for both in overlapping:
            shorter, longer = (self._encoder.continuing(each) for each in sorted(both, key=len))
            can_end = _can_end_words(self._encoder, shorter)
            if not can_end or overlap(*both, self._encoder.word_enders):
                raise self._error(
                    f"{longer!r} starts with {shorter!r}, which is therefore the more probable in"
                    " any model. Add to both what follows them."
                )
        return bool(overlapping)

    def continuations(self, field: str) -> list[Prompt]:
        """The tokens of each text in the pair's "answer" or "foil"."""
        answers = getattr(self._meant, field)
        if self._unclear_spaces:
            raise self._error(self._unclear_spaces)
        if answers == ():
            raise self._error(
                f"it has no {field}. Give the text that follows as {field}= (a file's token ids "
                "need token_ids=True), or pass a metric= that needs none, such as surprisal_of."
            )
        return [self._continuation(answer, field) for answer in each_of(answers)]

    def next_token(self, text: str) -> int:
        """The one token that spells `text` after the clean prompt."""
        may_mend = self._encoder.joins_spaces and not self._pair.literal
        if self._meant.clean.endswith(" ") and is_a_word(text) and may_mend:
            raise self._error(
                f"its prompt ends in a space, which belongs to the word {text!r}. End it without,"
                " and start the word with one; or pass literal=True."
            )
        # A space that was moved from the prompt to its answers comes before this text too.
        lacks_space = self._meant.clean != self._pair.clean and not text.startswith(" ")
        tokens = self._continuation(f" {text}" if lacks_space else text, "text")
        if len(tokens) > 1:
            raise self._error(
                f"the text {text!r} is not one token for this model, which reads it as "
                f"{self._encoder.pieces(tokens)}. Choose a word that is, and mind its leading "
                "space."
            )
        return tokens[0]

    @cached_property
    def _unclear_spaces(self) -> str | None:
        return why_spaces_are_unclear(self._meant)

    def _continuation(self, answer: Answer, role: str) -> Prompt:
        """The tokens that spell it after the clean prompt. Errors call it the `role`."""
        if isinstance(answer, TokenId):
            if answer.number >= self._encoder.vocabulary:
                raise self._error(
                    f"the {role} is token {answer.number}, and the model has "
                    f"{self._encoder.vocabulary}. Use the model that the ids were made for."
                )
            return (int(answer.number),)
        if not isinstance(answer, str):
            raise self._error(
                f"the {role} {answer!r} is not text. Pass it as a str, with any leading space, or "
                "as a TokenId."
            )
        if not answer:
            raise self._error(f"the {role} is empty. Give the text that follows the prompt.")
        if answer not in self._continuations:
            self._continuations[answer] = self._encoder.continuation(self._meant.clean, answer)
        if (tokens := self._continuations[answer]) is None:
            alone = self._encoder.tokenizer.encode(answer, add_special_tokens=False)
            raise self._error(
                f"this model's tokens cannot spell the {role} {answer!r} after the prompt; it "
                f"reads it as {self._encoder.pieces(alone)}. Reword it, and mind its leading space."
            )
        if problem := self._encoder.why_not_embedded(tokens):
            raise self._error(problem)
        return tokens


def overlap(one: Prompt, other: Prompt, enders: Collection[int] | None = None) -> bool:
    """Whether the longer starts with all of the shorter, and so is part of its probability.

    With `enders`, each text is scored with one of those tokens after it, which may part them.
    """
    shorter, longer = sorted((one, other), key=len)
    if len(shorter) == len(longer) or longer[: len(shorter)] != shorter:
        return False
    return enders is None or longer[len(shorter)] in enders


def distinct_events(texts: Sequence[Prompt], enders: Collection[int] | None = None) -> list[int]:
    """The indices of the texts whose probabilities add up to that of any of them."""
    index_of = {tokens: index for index, tokens in enumerate(texts)}

    def continues_another(tokens: Prompt) -> bool:
        starts = (tokens[:length] for length in range(1, len(tokens)))
        return any(start in index_of and overlap(start, tokens, enders) for start in starts)

    return [index for tokens, index in index_of.items() if not continues_another(tokens)]


def splits_last_word(encoder: Encoder, one: Prompt, other: Prompt) -> bool:
    """Whether one text's tokens start the other's, which goes on with no space between."""
    return (
        overlap(one, other)
        and _can_end_words(encoder, encoder.decode(min(one, other, key=len)))
        and not overlap(one, other, encoder.word_starts)
    )


def _can_end_words(encoder: Encoder, text: str) -> bool:
    """Whether the token after that text shows that its last word has ended."""
    return encoder.joins_spaces and takes_a_space(text)
