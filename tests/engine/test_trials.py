"""What a trial remembers, and what each tolerance takes for an error."""

import math
from unittest import mock

import pytest
import torch

from gps_metrics.engine.executors.trials import DEVICES, LOGITS, STATES, Evidence, Trials
from gps_metrics.engine.request import Unsupported


def test_a_failure_is_remembered_with_its_cause_but_a_lack_of_memory_is_not():
    trials, broken = Trials(), mock.Mock(side_effect=KeyError("mask"))
    assert not trials.passes("broken", broken)
    with pytest.raises(Unsupported, match=r"a trial pass fails \(KeyError: 'mask'\)"):
        trials.require("broken", broken)
    assert broken.call_count == 1

    crowded = mock.Mock(side_effect=[torch.OutOfMemoryError, torch.OutOfMemoryError, None])
    assert not trials.passes("crowded", crowded)
    with pytest.raises(torch.OutOfMemoryError):
        trials.require("crowded", crowded)
    assert trials.passes("crowded", crowded)


def test_evidence_covers_only_what_one_trial_has_reached_and_none_after_a_failure():
    evidence = Evidence()
    for sizes in (9, 1), (1, 9):
        evidence.require("key", sizes, mock.Mock())
    assert evidence.covers("key", (8, 1))
    assert not evidence.covers("key", (2, 2)) and not evidence.covers("other", (1, 1))
    with pytest.raises(Unsupported):
        evidence.require("key", (2, 2), mock.Mock(side_effect=Unsupported))
    assert not evidence.covers("key", (8, 1))


def test_one_wrong_token_counts_in_full_among_states():
    expected = torch.tensor([[1.0, -1.0], [-1.0, 1.0]]).repeat(50, 1)
    found = expected.clone()
    found[7] += 0.5
    assert STATES.error(found, expected) == pytest.approx(0.5 / math.sqrt(100 / 99))
    assert DEVICES.error(found, expected) == pytest.approx(0.05)
    assert LOGITS.error(found, expected) == pytest.approx(0.05 / math.sqrt(2))


@pytest.mark.parametrize("tolerance", [LOGITS, STATES])
def test_a_nan_never_agrees(tolerance):
    expected = torch.eye(3)
    with pytest.raises(Unsupported, match="they are off by nan"):
        tolerance.require(expected / expected, expected, torch.bfloat16, "they")
