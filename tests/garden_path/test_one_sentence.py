"""`python -m gps_metrics.garden_path`."""

import re

import pytest
from support.suite import ROOT

from gps_metrics.data.files import read_toml
from gps_metrics.garden_path.__main__ import QUESTION, main
from gps_metrics.garden_path.stimuli import Study, load_stimuli

SENTENCE = ["The old man the boat.", "--word=man"]


def test_it_asks_as_the_study_does():
    assert read_toml(QUESTION, Study) == load_stimuli(ROOT / "fixtures" / "english-2").study


def test_it_prints_readings_and_surprisals_and_draws_curves(tmp_path, capsys):
    figure = tmp_path / "curves.svg"
    twin = "--twin=The old man is a noun phrase, with a noun."
    main([*SENTENCE, twin, "--model=openai-community/gpt2", f"--figure={figure}"])
    printed = capsys.readouterr().out
    assert len(re.findall(r'reads "man" as a (verb|noun), by \d\.\d\d logits', printed)) == 4
    assert re.search(r"boat\. +\d+\.\d +█", printed)
    assert re.search(r"ambiguous +▁{12}  no rise", printed)
    assert re.search(r"last +\S{11}█", printed)
    assert "does not read the first as a verb" in printed
    assert "disambiguating" in figure.read_text()


@pytest.mark.parametrize(
    ("extra", "message"),
    [("--word=men", '"men" occurs 0 times'), ("--twin=An old man fell.", "the twin differs")],
)
def test_a_bad_sentence_is_refused_before_any_model_loads(extra, message):
    with pytest.raises(SystemExit, match=message):
        main([*SENTENCE, extra, "--model=/nowhere"])
