"""A rehearsal of `benchmarks.breadth`, on a model too small to be worth timing."""

import inspect
from dataclasses import replace

import pytest
import torch
from support.tiny import tiny_module, word_tokenizer

import gps_metrics
from benchmarks.breadth import __main__ as breadth
from benchmarks.breadth.plain import ANSWER, FOIL
from benchmarks.breadth.rows import every_row, sentences

pytestmark = pytest.mark.filterwarnings("ignore::gps_metrics.CircuitWarning")

# They take a model only for its tokenizer or its shape.
RUN_NO_MODEL = {"in_chat", "random_circuits", "tokens_at", "with_words"}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A model that has begun to learn the task, since a share needs a clear gap to divide by."""
    plural, singular = zip(*sentences(200), strict=True)
    texts = [*(text + ANSWER for text in plural), *(text + FOIL for text in singular)]
    words = sorted({"and", *" ".join(texts).split()})
    tokenizer = word_tokenizer(more_tokens=[f"▁{word}" for word in words])
    module = tiny_module("llama", vocab_size=len(tokenizer))
    optimiser = torch.optim.Adam(module.parameters(), lr=0.01)
    for step in range(40):
        batch = tokenizer.encode(texts[step::40])
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, batch)), batch_first=True)
        last = torch.arange(len(ids)), torch.tensor([len(tokens) - 1 for tokens in batch])
        logits = module(ids).logits.roll(1, dims=1)
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(logits[last], ids[last]).backward()
        optimiser.step()
    folder = tmp_path_factory.mktemp("agreement")
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def rows(source):
    return every_row(gps_metrics.load_model(source, device="cpu", bos=True), source)


def test_every_public_experiment_has_a_row(rows):
    public = {name: getattr(gps_metrics, name) for name in gps_metrics.__all__}
    functions = {name: each for name, each in public.items() if inspect.isfunction(each)}
    take_a_model = {
        name
        for name, function in functions.items()
        for parameter in inspect.signature(function).parameters.values()
        if parameter.annotation in (gps_metrics.Model, "Model")
    }
    assert {row.experiment for row in rows} == take_a_model - RUN_NO_MODEL | {"pytest"}


def test_the_plain_ways_give_our_answers(rows):
    in_this_process = [row for row in rows if row.experiment != "pytest"]
    timings = {row.name: breadth.measure(row, sentences(8), rounds=1) for row in in_this_process}
    assert [name for name, timing in timings.items() if not timing.agrees] == []


def test_a_wrong_answer_fails_the_command(source, rows, monkeypatch, capsys):
    wrong = replace(rows[0], plain=lambda texts: rows[0].plain(texts) + 0.1)
    monkeypatch.setattr(breadth, "every_row", lambda *_: [wrong, *rows[1:]])
    with pytest.raises(SystemExit, match="do not agree"):
        breadth.main([f"--model={source}", "--pairs", "2", "3", "--only", "logit_diff", "patch"])
    lines = capsys.readouterr().out.splitlines()
    assert ["differ" in line for line in lines if line.startswith("| `")] == [True, False]
