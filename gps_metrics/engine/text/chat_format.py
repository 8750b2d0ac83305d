"""What a tokenizer's own chat template shows: how a chat starts, and how the model's turn ends."""

from typing import Any

from jinja2 import TemplateError

_QUESTION, _ANSWER = "\ue000", "\ue001"  # for private use, and so in no template
_ASKED = {"role": "user", "content": _QUESTION}
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_INSTRUCTED = {"role": "system", "content": _QUESTION}


class ChatFormat:
    """Without a template, all its fields are empty."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A chat of one question, as far as the model's turn.
        self.question = self._rendered([_ASKED], add_generation_prompt=True)
        chats = self.question, self._rendered([_INSTRUCTED, _ASKED])
        # Their first lines alone, since a date or a default system turn may follow.
        first_lines = (chat.partition(_QUESTION)[0].lstrip().partition("\n")[0] for chat in chats)
        self.openings = tuple(filter(None, first_lines))
        # What follows the model's words, in the last turn and in an earlier one.
        answered = self._rendered([_ASKED, _ANSWERED]), self._rendered([_ASKED, _ANSWERED, _ASKED])
        self.after_answers = [chat.partition(_ANSWER)[2].lstrip() for chat in answered]

    def opens(self, text: str) -> bool:
        """Whether the text starts as the template starts a chat."""
        return text.lstrip().startswith(self.openings)

    def _rendered(self, turns: list[dict[str, str]], **options: Any) -> str:
        try:
            return str(self._tokenizer.apply_chat_template(turns, tokenize=False, **options))
        except (ValueError, TypeError, TemplateError):  # it has none, or refuses such turns
            return ""
