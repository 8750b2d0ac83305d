"""Prompts as a user's turn in the model's chat template."""

from collections.abc import Iterable

from jinja2 import TemplateError

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.inputs.pairs import Answer, Answers, Location, Pair, Side, Span
from gps_metrics.engine.model import Model
from gps_metrics.engine.text.items import EncodedPair

_PLACEHOLDER = "\ue000"  # for private use, and so in no template


def in_chat(
    model: Model, pairs: Iterable[Pair], *, system: str | None = None, reply: str = ""
) -> list[Pair]:
    """The `pairs`, with each prompt as a user's turn in `model`'s chat template.

    `system` is an optional turn before it, and `reply` the start of the model's answer after it.

    Named positions stay on their words. Where the new prompt ends in white space, as most templates
    do, answers and foils lose their leading space.
    """
    before, _, after = _rendered(model, system, _PLACEHOLDER).partition(_PLACEHOLDER)

    def wrapped(item: EncodedPair, side: Side) -> str:
        text = getattr(item.pair, side)
        starts_like_it = before.strip() and text.startswith(before)
        ends_like_it = after.strip() and text.endswith(after)
        if item.pair._is_chat or starts_like_it or ends_like_it:
            raise item.error(
                "it is in the chat template already. Call in_chat once, on the plain prompts."
            )
        if _rendered(model, system, text) != before + text + after:
            raise item.error(
                f"the chat template would alter the {side} prompt. Take white space off its ends."
            )
        return before + text + after + reply

    def unspaced(answer: Answer) -> Answer:
        follows_a_space = isinstance(answer, str) and (after + reply)[-1:].isspace()
        return (str(answer).removeprefix(" ") or answer) if follows_a_space else answer

    def spelt(answers: Answers) -> Answers:
        return tuple(map(unspaced, answers)) if isinstance(answers, tuple) else unspaced(answers)

    def moved(item: EncodedPair, name: str, side: Side) -> Span:
        return item.span_at(name, side if item.pair.corrupted else "clean").shifted(len(before))

    def converted(item: EncodedPair) -> Pair:
        pair = item.pair
        positions: dict[str, Location | tuple[Location, Location]] = {
            name: (moved(item, name, "clean"), moved(item, name, "corrupted"))
            for name in pair.positions
        }
        prompts = wrapped(item, "clean"), pair.corrupted and wrapped(item, "corrupted")
        new = Pair(
            *prompts,
            spelt(pair.answer),
            spelt(pair.foil),
            id=pair.id,
            positions=positions,
            extra=pair.extra,
        )
        return new._noting(origin=pair._origin, names=pair._names, is_chat=True)

    return list(map(converted, model.encode(pairs)))


def _rendered(model: Model, system: str | None, text: str) -> str:
    if not model.tokenizer.chat_template:
        raise CircuitError(
            f"{model.source} has no chat template. Use the pairs as they are, or a chat model."
        )
    turns = [] if system is None else [{"role": "system", "content": system}]
    turns.append({"role": "user", "content": text})
    try:
        return str(
            model.tokenizer.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        )
    except TemplateError as error:
        raise CircuitError(
            f"{model.source}: its chat template refuses these turns ({error}). Change them."
        ) from None
