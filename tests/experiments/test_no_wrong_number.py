"""Input that would give a wrong number without a word: it gives the right one, a warning or an
error.
"""

import json

import pytest
import torch
from support.suite import run
from support.tiny import ENGINES, WORDS, hooked, tiny_model, tiny_module, word_tokenizer

from gps_metrics import (
    CircuitError,
    CircuitWarning,
    Head,
    Pair,
    ablate,
    in_chat,
    load_model,
    load_pairs,
    logit_diff,
    patch,
    score,
)
from gps_metrics.garden_path.instrument import log_odds
from gps_metrics.loading import hardware

pytestmark = pytest.mark.filterwarnings("error::gps_metrics.CircuitWarning")
PAIR = Pair("w3 w4 w5", "w3 w6 w5", " w1", " w2")
PAIRS = [Pair(f"w3 {word} w5", "w3 w6 w5", " w1", " w2") for word in WORDS[10:14]]


@pytest.fixture(scope="module")
def gpt2():
    return load_model("openai-community/gpt2")


def saved(folder, dtype, family="llama"):
    tiny_module(family).to(dtype).save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float32])
def test_bfloat16_is_the_default_only_for_a_checkpoint_that_is_stored_in_it(
    tmp_path, monkeypatch, stored
):
    monkeypatch.setattr(hardware, "HAS_BFLOAT16", True)
    folder = saved(tmp_path, stored)
    assert load_model(folder, device="cpu").dtype == (
        "bfloat16" if stored == torch.bfloat16 else "float32"
    )
    if stored != torch.bfloat16:
        with pytest.warns(CircuitWarning, match="stored in float.*bfloat16 can change its results"):
            assert load_model(folder, dtype="bfloat16").dtype == "bfloat16"


def test_a_baseline_in_bfloat16_still_compares_and_the_warning_is_in_every_view(
    pytester, checkpoint
):
    source = (
        "def test_it(circuit_model, claim):\n    assert claim(logit_diff(circuit_model, PAIRS))"
        " != 0"
    )
    model = f"--circuit-model={checkpoint}"
    asked = run(
        pytester, model, "--circuit-dtype=bfloat16", "--snapshot-update", "-Wdefault", source=source
    )
    views = [
        asked.output.partition("circuit claims")[2],
        *(p.read_text() for p in (pytester.path / "out").iterdir() if p.name != "metrics.csv"),
    ]
    assert ["bfloat16 can change its results" in view for view in views] == [True] * 4
    later = run(pytester, model)
    assert (later.exit, later.claims["test_it"]["change"]["value_was"]) == (
        0,
        asked.claims["test_it"]["value"],
    )


def switches():
    products = torch.backends.cuda.matmul
    shortened = products.allow_bf16_reduced_precision_reduction
    return (
        products.fp32_precision,
        torch.backends.mkldnn.matmul.fp32_precision,
        shortened,
        torch.is_autocast_enabled("cpu"),
    )


@pytest.mark.parametrize(
    "turn_on",
    [
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
        lambda: setattr(torch.backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_torchs_shortcuts_are_off_while_measuring_and_as_they_were_after(turn_on):
    model, seen = tiny_model(), set()
    model.module.model.norm.register_forward_hook(
        lambda *_: seen.add((*switches(), torch.backends.cuda.matmul.allow_tf32))
    )
    expected = logit_diff(model, PAIRS).by_item
    try:
        turn_on()
        with torch.autocast("cpu"):
            before = switches()
            assert logit_diff(model, PAIRS).by_item == expected
            assert switches() == before
    finally:
        torch.set_float32_matmul_precision("highest")
    assert seen == {("ieee", "ieee", False, False, False)}


@pytest.mark.parametrize("family", ["gemma3", "gemma2", "qwen3", "gpt2", "gpt-neox"])
def test_a_folder_without_its_tokenizer_is_refused(tmp_path, family):
    tiny_module(family).save_pretrained(tmp_path)
    with pytest.raises(CircuitError, match="no tokenizer files"):
        load_model(tmp_path)


def test_text_that_the_tokenizer_lacks_is_refused():
    with pytest.raises(CircuitError, match="no token for 'zebra'"):
        logit_diff(tiny_model(), [Pair("w3 zebra w5", None, " w1", " w2")])


@pytest.mark.parametrize(
    "pair", [Pair("w3 w30", None, " w1", " w2"), Pair("w3 w4", None, " w30", " w2")]
)
def test_a_token_past_the_embedding_is_named(pair):
    with pytest.raises(
        CircuitError, match="'w30' is number 33, and the model has embeddings for 20"
    ):
        logit_diff(tiny_model(vocab_size=20), [pair])


def test_so_is_a_no_break_space_before_a_word_but_not_before_punctuation(gpt2):
    logit_diff(gpt2, [Pair("Really\xa0? The keys to the cabinet", None, " are", " is")])
    with pytest.warns(CircuitWarning, match="no-break space"):
        logit_diff(gpt2, [Pair("The keys to\xa0the cabinet", None, " are", " is")])


def test_so_are_answers_that_the_model_rules_out_but_not_rare_ones(gpt2):
    prompt = "The nurse said that"
    logit_diff(gpt2, [Pair("The senators near the lake", None, " dance", " dances")])
    with pytest.warns(CircuitWarning, match="both '673' and '339' all but impossible"):
        logit_diff(gpt2, [Pair(prompt, None, "673", "339")])


@pytest.mark.parametrize(("n_labels", "is_refused"), [(3, False), (2, True), (4, True)])
def test_token_indices_that_were_counted_with_another_tokenizer_are_refused(
    tmp_path, n_labels, is_refused
):
    row = {
        "clean": PAIR.clean,
        "corrupt": PAIR.corrupted,
        "answers": [" w1"],
        "wrong_answers": [" w2"],
    }
    content = {"seq_labels": ["word"] * n_labels, "word_idxs": {"second": 1}, "prompts": [row]}
    (tmp_path / "pairs.json").write_text(json.dumps(content))
    model, pairs = tiny_model(), load_pairs(tmp_path / "pairs.json")
    expected = patch(model, pairs, Head(1, 1), at=1, unit="logits").value
    if is_refused:
        with pytest.raises(
            CircuitError, match=rf"row 1: .* a prompt of {n_labels} tokens.* this model reads 3"
        ):
            patch(model, pairs, Head(1, 1), at="second", unit="logits")
    else:
        assert patch(model, pairs, Head(1, 1), at="second", unit="logits").value == expected


@pytest.mark.parametrize("others", [PAIRS[::-1], [*PAIRS[1:], PAIR]], ids=["reversed", "shifted"])
def test_the_same_pair_at_two_indices_is_refused_unless_ids_say_what_is_meant(others):
    model = tiny_model()
    experiments = [logit_diff, lambda *args: patch(*args, Head(1, 1), at="last", unit="logits")]
    experiments += [lambda *args: -ablate(*args, Head(1, 1), at="last")]
    for measure in experiments:
        with pytest.raises(CircuitError, match="the same pair at different indices"):
            measure(model, PAIRS) - measure(model, others)
    named = [Pair(pair.clean, None, " w1", " w2", id=pair.clean) for pair in PAIRS]
    assert (logit_diff(model, named) - logit_diff(model, named[::-1])).largest < 1e-5


def test_other_prompts_in_the_same_order_are_still_matched_by_index():
    model, others = tiny_model(), [Pair(pair.clean + " w7", None, " w1", " w2") for pair in PAIRS]
    first, second = logit_diff(model, PAIRS), logit_diff(model, others)
    assert (first - second).by_item == {
        item: value - second.by_item[item] for item, value in first.by_item.items()
    }


@pytest.mark.parametrize(
    "stated", ["claim(measured.count(lambda each: each >= third)) == 3", "claim(measured) != 0"]
)
def test_a_reordered_file_changes_nothing_against_its_baseline(pytester, checkpoint, stated):
    source = """
        def test_it(circuit_model, claim):
            pairs = [Pair(f"w3 w{{n}}", None, " w1", " w2") for n in range(9)][::{}]
            measured = logit_diff(circuit_model, pairs)
            third = sorted(measured.by_item.values())[-3]
            assert {}
    """
    run(
        pytester,
        f"--circuit-model={checkpoint}",
        "--snapshot-update",
        source=source.format("+1", stated),
    )
    change = run(
        pytester, f"--circuit-model={checkpoint}", source=source.format("-1", stated)
    ).claims["test_it"]["change"]
    assert (change["flipped"], change["interval"] or [0, 0]) == (
        {},
        pytest.approx([0, 0], abs=1e-5),
    )


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("how", ["hook", "pre-hook", "forward"])
def test_the_users_change_to_the_unembedding_counts_once(engine, how):
    model = tiny_model().with_engine(engine)
    before, head = ablate(model, [PAIR], Head(1, 1), at="last").value, model.module.lm_head
    if how == "hook":
        head.register_forward_hook(lambda _, __, logits: 3 * logits)
    elif how == "pre-hook":
        head.register_forward_pre_hook(lambda _, inputs: 3 * inputs[0])
    else:
        head.forward = lambda states: 3 * states @ head.weight.T
    by_metric = score(
        model, [PAIR], metric=lambda prediction: prediction.logits[4] - prediction.logits[5]
    )
    measured = [
        each.value for each in (logit_diff(model, [PAIR]), log_odds(model, [PAIR]), by_metric)
    ]
    assert measured == pytest.approx([hooked(model, PAIR.clean, [])] * 3, abs=1e-4)
    assert ablate(model, [PAIR], Head(1, 1), at="last").value == pytest.approx(3 * before, abs=1e-4)


def test_a_hook_on_the_whole_model_is_not_ignored_in_silence():
    model = tiny_model()
    model.module.register_forward_hook(lambda *_: None)
    with pytest.raises(CircuitError, match="a hook on the model as a whole"):
        logit_diff(model, [PAIR])


def test_the_chat_template_is_never_applied_twice():
    model = tiny_model()
    model.tokenizer.chat_template = (
        "{% for turn in messages %}w30 {{ turn.content }} w31 {% endfor %}w32"
    )
    (once,) = in_chat(model, [PAIR])
    for pair, more in [(once, {"system": "w9"}), (Pair(once.clean, None, " w1", " w2"), {})]:
        with pytest.raises(CircuitError, match="in the chat template already"):
            in_chat(model, [pair], **more)
