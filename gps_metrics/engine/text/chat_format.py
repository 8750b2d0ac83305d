"""What a tokenizer's own chat template shows: how a chat starts, and how the model's turn ends."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any

from jinja2 import TemplateError

# For private use, and so in no template.
_QUESTION, _ANSWER, _PERCENT = "\ue000", "\ue001", "\ue002"
_ASKED = {"role": "user", "content": _QUESTION}
_ANSWERED = {"role": "assistant", "content": _ANSWER}
_INSTRUCTED = {"role": "system", "content": _QUESTION}
THINKING_OPTIONS = ("enable_thinking", "thinking")
# What a template gets for today. Llama 3's has this date where it has no clock.
_TODAY = datetime(2024, 7, 26)
_DATE_DIRECTIVE = re.compile(r"%[-_0^]?[aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyYzZ]")


def with_a_fixed_date(jinja: str, options: Mapping[str, Any]) -> str:
    """A macro hides the clock, since transformers passes a template no functions of ours."""
    if "strftime_now" not in jinja:
        return jinja
    directives = _DATE_DIRECTIVE.findall(f"{jinja} {options}")
    fills = {"%%": _PERCENT} | {each: _TODAY.strftime(each) for each in directives}
    filters = [f"|replace('{old}', '{new}')" for old, new in {**fills, _PERCENT: "%"}.items()]
    macro = "{% macro strftime_now(format) %}{{ format" + "".join(filters) + " }}{% endmacro %}"
    return macro + "{{ '' }}" + jinja  # a newline right after a block would be dropped


class ChatFormat:
    """Without a template, all its fields are empty."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        # A chat of one question, as far as the model's turn.
        self.question = self._rendered([_ASKED], add_generation_prompt=True)
        chats = [
            self._rendered(turns, **options)
            for turns in ([_ASKED], [_INSTRUCTED, _ASKED])
            for options in ({}, dict.fromkeys(THINKING_OPTIONS, False))
        ]
        # Their first lines alone, since a default system turn may follow.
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
            jinja = with_a_fixed_date(self._tokenizer.get_chat_template(), {})
            options |= {"chat_template": jinja, "tokenize": False}
            return str(self._tokenizer.apply_chat_template(turns, **options))
        except (ValueError, TypeError, TemplateError):  # it has none, or refuses such turns
            return ""
