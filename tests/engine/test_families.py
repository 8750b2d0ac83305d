"""A dozen unlike families from the survey, which holds every engine to plain hooked passes."""

import pytest
from support.broken_engine import misread

from benchmarks.families.survey import examine
from benchmarks.families.table import CheckResult, Finding, write_table
from benchmarks.families.tiny_models import tiny_module, word_tokenizer
from gps_metrics import CircuitError, Pair, generate, load_model, patch

PAIRS = [Pair("w3 w4 w5", "w3 w6 w5", " w1", " w2")]
# The default engine's executors, and whether TransformerLens runs the family too.
FAMILIES = {
    "phi3": ({"packed", "general"}, True),  # past a length, all positions change
    "deepseek_v3": ({"packed"}, True),  # latent attention and experts
    "opt": ({"packed"}, True),  # its MLP sees tokens without their prompts
    "falcon_h1": ({"general"}, True),  # Mamba beside attention, and scaled logits
    "qwen3_5_text": ({"general"}, True),  # linear attention
    "lfm2": ({"general"}, True),  # convolutions
    "mamba": ({"general"}, True),  # no heads at all
    "gemma3n_text": ({"general"}, False),  # shared keys and values, and four residual streams
    "gemma4_text": ({"general"}, True),  # shared keys and values, and heads of two widths
    "bloom": ({"general"}, True),  # ALiBi; attention and MLP add the residual themselves
    "gpt_neo": ({"general"}, True),  # a window that is not in the mask
    "bart": ({"general"}, False),  # norms after the sums
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_is_right_in_every_engine_that_takes_it(family):
    executors, has_reference = FAMILIES[family]
    finding = examine(family)
    verdicts = [outcome.verdict for outcome in finding.outcomes.values()]
    assert verdicts == ["right", "right", "right" if has_reference else "refused"], str(finding)
    assert set(finding.executors) == executors
    assert (finding.further["gradients"].verdict, finding.is_faulty) == ("right", False)


@pytest.mark.parametrize(
    ("family", "cause"),
    [("hrm_text", "several stacks of layers"), ("prophetnet", "one prediction at each token")],
)
def test_a_family_without_such_sites_is_refused_with_the_cause(family, cause):
    with pytest.raises(CircuitError, match=cause):
        patch(load_model(tiny_module(family), word_tokenizer()), PAIRS, "L0resid", at="last")


@pytest.mark.parametrize(
    ("family", "why_slower"),
    [("bart", "misreads padding"), ("rwkv", "misreads a batch"), ("roberta", "its own cache")],
)
def test_generation_gives_up_no_more_speed_than_a_family_needs(family, why_slower):
    model = load_model(tiny_module(family, vocab_size=43), word_tokenizer())
    generate(model, ["w3 w4", "w5 w6", "w3 w4 w5 w6 w7", "w8 w4 w5 w9 w7"], max_tokens=4)
    assert model.executors["generation"].endswith(why_slower)


def test_a_layer_without_heads_has_residual_and_mlp_sites():
    model = load_model(tiny_module("lfm2"), word_tokenizer())
    assert {head.layer for head in model.heads} == {1, 3}
    for site in ("L0resid", "L0mlp", "L0N3"):
        assert patch(model, PAIRS, site, at="last", unit="logits").largest > 0
    for site in ("L0H0", "L0attn"):
        with pytest.raises(CircuitError, match=f"has no {site}, since that layer has no attention"):
            patch(model, PAIRS, site, at="last")


def test_the_survey_notices_an_engine_that_is_wrong(monkeypatch):
    misread(monkeypatch, lambda values: 1.01 * values)
    finding = examine("helium")
    assert finding.outcomes["fast"].verdict == "wrong"
    assert finding.is_faulty


def test_the_table_counts_only_what_was_built_and_keeps_the_pages_own_text(tmp_path):
    page = tmp_path / "families.md"
    page.write_text("# Method\n\n## Results\n\nold figures\n")
    engines = ("fast", "general", "transformer_lens")
    right = Finding("a", dict.fromkeys(engines, CheckResult("right")), {"packed": None})
    refused = Finding("b", dict.fromkeys(engines, CheckResult("refused", "it is odd")))
    write_table(page, [right, refused, Finding("c", not_built="ImportError: timm")])
    text = page.read_text()
    assert text.startswith("# Method")
    assert "old figures" not in text
    assert "| `fast` | 1 (50%) | 1 | 0 | 0 |" in text
    assert "| refused: it is odd | 1 | b |" in text
