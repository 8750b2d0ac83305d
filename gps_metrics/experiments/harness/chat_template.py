"""A model's chat template, with a place left for a prompt."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from gps_metrics.data.errors import CircuitError
from gps_metrics.engine.text.chat_format import THINKING_OPTIONS, with_a_fixed_date
from gps_metrics.model import Model

Turn = Mapping[str, Any]

_PLACEHOLDER = "\ue000"  # for private use, and so in no template
_PROMPT = "{prompt}"
_SET_BY_US = ("tokenize", "add_generation_prompt", "continue_final_message", "conversation")
# How reasoning models open a block of thought, and how they close it.
_THOUGHTS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",
    "<reasoning>": "</reasoning>",
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",
    "<|START_THINKING|>": "<|END_THINKING|>",
    "<|channel>thought": "<channel|>",
}


def conversation_of(system: str | None, turns: Sequence[Turn]) -> list[Turn]:
    """All the turns, with a placeholder for the prompt."""
    given: list[Any] = [turns] if isinstance(turns, Mapping | str) else list(turns)
    for turn in given:
        if not (isinstance(turn, Mapping) and "role" in turn):
            raise CircuitError(
                f'{turn!r:.60} is not a turn. Write it as {{"role": "user", "content": "..."}}.'
            )
    first: list[Turn] = [] if system is None else [{"role": "system", "content": system}]
    if not any(_PROMPT in str(turn.get("content")) for turn in given):
        given.append({"role": "user", "content": _PROMPT})
    return first + [_with_text(turn, _PROMPT, _PLACEHOLDER) for turn in given]


def _with_text(content: Any, old: str, new: str) -> Any:
    """A turn, or a part of one, with `new` wherever its text has `old`."""
    if isinstance(content, Mapping):
        return {name: _with_text(part, old, new) for name, part in content.items()}
    if isinstance(content, list):
        return [_with_text(part, old, new) for part in content]
    return content.replace(old, new) if isinstance(content, str) else content


@dataclass(frozen=True)
class Template:
    """`options` are the user's, for the template."""

    model: Model
    conversation: list[Turn]
    options: Mapping[str, Any]

    @cached_property
    def _jinja(self) -> str:
        tokenizer, chosen = self.model.tokenizer, self.options.get("chat_template")
        if not (tokenizer.chat_template or chosen):
            raise CircuitError(
                f"{self.model.source} has no chat template. Use the pairs as they are, or a chat"
                " model."
            )
        jinja = tokenizer.get_chat_template(chosen, self.options.get("tools"))
        return with_a_fixed_date(jinja, self.options)

    def rendered(self, text: str) -> str:
        """The whole chat, with `text` as the prompt, up to where the model answers."""
        tokenizer, name = self.model.tokenizer, self.model.source
        for option in set(self.options).intersection(_SET_BY_US):
            raise CircuitError(
                f"in_chat sets {option}= itself. Leave it out; reply= starts the model's answer."
            )
        turns = _with_text(self.conversation, _PLACEHOLDER, text)
        options = {**self.options, "chat_template": self._jinja}
        try:
            return str(
                tokenizer.apply_chat_template(
                    turns, tokenize=False, add_generation_prompt=True, **options
                )
            )
        except (TemplateError, TypeError) as error:
            raise CircuitError(
                f"{name}: its chat template refuses these turns ({error}). Change them."
            ) from None

    def around_the_prompt(self) -> tuple[str, str]:
        """What it puts before the prompt, and after."""
        parts = self.rendered(_PLACEHOLDER).split(_PLACEHOLDER)
        if len(parts) != 2:
            raise CircuitError(
                f"{self.model.source}: its chat template shows the prompt {len(parts) - 1} times."
                f' Put "{_PROMPT}" once, in a turn that the template prints.'
            )
        return parts[0], parts[1]

    def require_known_options(self) -> None:
        """A template ignores what it does not know, so a misspelt option would do nothing."""
        known = {*re.findall(r"\w+", self._jinja), "chat_template", *THINKING_OPTIONS, *_SET_BY_US}
        for option in sorted(self.options.keys() - known):
            raise CircuitError(
                f"{self.model.source}: its chat template has no option {option}. Check the name, or"
                " leave it out."
            )

    @property
    def asks_for_thinking(self) -> bool:
        """Whether the user's options do."""
        return any(self.options.get(option) for option in THINKING_OPTIONS)

    def before_answer(self, reply: str) -> tuple["Template", str]:
        """A template, and a `reply` to follow it, after which an answer comes and not a thought.

        Unless the user asked for thinking, or wrote a thought in the `reply`.
        """
        if self.asks_for_thinking:
            return self._thinking(True), reply
        if any(mark in reply for marks in _THOUGHTS.items() for mark in marks):
            return self, reply
        turned_off = self._thinking(False)
        _, ending = turned_off.around_the_prompt()
        for opening, closing in _THOUGHTS.items():
            if ending.rfind(opening) > ending.rfind(closing):
                return turned_off, f"{closing}\n\n{reply}"
        return turned_off, reply

    def _thinking(self, is_on: bool) -> "Template":
        """Under each name of that option, whichever the template knows."""
        return replace(self, options={**self.options, **dict.fromkeys(THINKING_OPTIONS, is_on)})
