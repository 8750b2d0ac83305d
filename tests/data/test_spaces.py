"""The space before an answer, when its prompt gets a new ending."""

import pytest

from gps_metrics import Pair, TokenId
from gps_metrics.data.inputs.spaces import with_spaces_after


@pytest.mark.parametrize(
    ("prompt", "ending", "answer", "expected"),
    [
        ("Name:", "assistant\n", " Ann", "Ann"),
        ("Name:", 'It is "', " Ann", "Ann"),
        ("Name:\n", "It is", "Ann", " Ann"),
        ("Name:\n", "[/INST]", "Ann", " Ann"),  # the prompt's white space set it off
        ("Name:", "[/INST]", "Ann", "Ann"),
        ("Name:\n", "Answer:", "猫", "猫"),
        ("Sum:", "It is", "4", " 4"),
        ("Sum:", "It is 1", "4", "4"),
        ("Sum:", "It is", TokenId(4), TokenId(4)),
    ],
)
def test_it_is_what_prose_has_after_that_ending(prompt, ending, answer, expected):
    spaced = with_spaces_after(ending, Pair(prompt, None, answer, [answer]))
    assert (spaced.answer, spaced.foil) == (expected, (expected,))
    assert with_spaces_after(ending, Pair(prompt, None, answer, literal=True)).answer == answer
