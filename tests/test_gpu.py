"""On CUDA, where there is a GPU.

Each test also runs on pretend GPUs, so that it is never dead code.
"""

import gc
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from accelerate import dispatch_model
from support.fake_gpus import fake_gpus
from support.tiny import ENGINES, WORDS, tiny_module, word_tokenizer

from gps_metrics import (
    Circuit,
    CircuitError,
    Head,
    Noise,
    Pair,
    ablate,
    activations,
    attention,
    attention_pattern,
    attribute,
    direct_effects,
    find_circuit,
    find_direction,
    generate,
    kl_from_clean,
    load_model,
    load_sae,
    logit_diff,
    logit_lens,
    patch,
    prob_diff,
    surprisal,
    sweep,
    top_tokens,
)
from gps_metrics.engine.memory import GPU_TOKENS
from gps_metrics.engine.weights.random_weights import randomise
from gps_metrics.engine.weights.versions import Differences
from gps_metrics.experiments.controls import random_vectors
from gps_metrics.garden_path.instrument import footprint, log_odds
from gps_metrics.loading.load import size_of

PAIRS = [
    Pair(f"w3 w4 {w} w6 w7 w8 w9", f"w3 w4 {w} w5 w5 w7 w8 w9", " w1", " w2") for w in WORDS[10:14]
]
SEARCHED = [Pair(f"{w} w3 w4 w6 w7 w8", f"{w} w3 w4 w5 w9 w6", " w1", " w2") for w in WORDS[10:18]]


def saved(family, folder):
    tiny_module(family).bfloat16().save_pretrained(folder)
    word_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["gemma3", "gemma3-multimodal"])
def gemma(request, tmp_path_factory):
    return saved(request.param, tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def like_27b(tmp_path_factory):
    """With a vision tower."""
    return saved("gemma3-multimodal", tmp_path_factory.mktemp("multimodal"))


@pytest.fixture(scope="module")
def small_gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    layer_types = ["sliding_attention", "full_attention", "sliding_attention"]
    tiny_module("gemma3", num_hidden_layers=3, layer_types=layer_types).save_pretrained(folder)
    word_tokenizer(more_tokens=["▁a"]).save_pretrained(folder)  # "a" shows where words start
    return folder


@pytest.fixture(params=["cuda", "fake"])
def fake(request):
    """The pretend GPUs, or None on real ones."""
    if request.param == "fake":
        with fake_gpus(1e9, 1e9) as gpus:
            yield gpus
    elif torch.cuda.is_available():
        yield None
    else:
        pytest.skip("needs a CUDA GPU")


@contextmanager
def memory_limited(fake, spare):
    """GPU 0 has only `spare` bytes more than are in use now."""
    gc.collect()
    torch.cuda.empty_cache()
    total, limit = torch.cuda.mem_get_info(0)[1], torch.cuda.memory_reserved(0) + spare

    def set_limit(size):
        if fake:
            fake.capacity[0] = size
        else:
            torch.cuda.set_per_process_memory_fraction(size / total, 0)

    set_limit(limit)
    try:
        yield
    finally:
        set_limit(total)


def every_experiment(model):
    pairs, heads = PAIRS[:2], [Head(0, 1), Head(3, 2)]
    sites = [*heads, model.layers[1], (model.layers[0].at("first_difference"), heads[1])]
    (vector,) = activations(model, pairs[:1], "L1resid", at="last")["L1resid"]
    steered = model.with_edits({"L1resid": lambda x: x + vector / 4})
    measured = [
        logit_diff(model, pairs),
        log_odds(model, pairs),
        *sweep(model, pairs, sites, at="last", unit="logits").values(),
        ablate(model, pairs, heads, at="last", to="mean"),
        attention(model, pairs, heads[1], query="last", key=4),
        *random_vectors(model, pairs[:1], heads, at="last", draws=1),
        ablate(model, pairs, heads, at="all", to=Noise(0.5)),
        patch(steered, pairs, heads, at="all", unit="logits", source=model),
        ablate(steered, pairs[:1], keep=Circuit(["L0H1->L2H1v", "L2H1->output"]), to="resample"),
    ]
    return by_item(measured)


@pytest.fixture(scope="module")
def on_the_cpu(like_27b):
    return every_experiment(load_model(like_27b, device="cpu", dtype="float32"))


@pytest.mark.parametrize("engine", ENGINES)
def test_a_gpu_gives_what_the_cpu_gives(fake, like_27b, on_the_cpu, engine):
    last = f"cuda:{torch.cuda.device_count() - 1}"
    model = load_model(like_27b, device=last, dtype="float32", engine=engine)
    assert every_experiment(model) == pytest.approx(on_the_cpu, abs=1e-3)
    assert {model.device} == {str(weight.device) for weight in model.module.parameters()} == {last}


def looked_inside(model):
    sae = load_sae(Path(__file__).parent / "support" / "saes" / "sae_lens" / "standard")
    features, options = sae.features[:6], {"at": "last", "unit": "logits"}
    directions = [
        find_direction(model, PAIRS, "L1resid", at="last", method=method, steps=2, holdout=PAIRS)
        for method in ("das", "probe")
    ]
    steered = model.with_edits({directions[1]: lambda x: x + 1, features[0]: "zero"})
    measured = [
        *logit_lens(model, PAIRS).values(),
        *direct_effects(
            model, PAIRS, [*model.heads[:2], "L1N3", directions[0], features[1]]
        ).values(),
        *attribute(model, PAIRS, features, **options).values(),
        patch(model, PAIRS, features, **options),
        patch(model, PAIRS, directions[0], **options),
    ]
    texts = [*generate(steered, PAIRS, max_tokens=3), *generate(model, PAIRS, temperature=1)]
    weights = attention_pattern(model, PAIRS[0], "L1H0").weights[-1].tolist()
    return by_item(measured) + weights, texts + top_tokens(model, PAIRS, layer=1)[0]


@pytest.mark.filterwarnings("ignore::gps_metrics.CircuitWarning")
def test_a_look_inside_is_on_a_gpu_as_on_the_cpu(fake, small_gemma):
    (numbers, texts), (expected, expected_texts) = (
        looked_inside(load_model(small_gemma, device=device)) for device in ("cuda:0", "cpu")
    )
    assert numbers == pytest.approx(expected, abs=1e-3)
    assert texts == expected_texts


def by_item(measured):
    return [value for each in measured for value in each.by_item.values()]


def scored_over_the_vocabulary(model):
    def own_metric(prediction):
        assert prediction.logits.device.type == prediction.clean.log_probs.device.type == "cpu"
        return prediction.logits[5] - prediction.logits.mean()

    longer = [Pair(pair.clean, pair.corrupted, " w1 w2", " w2") for pair in PAIRS]
    metrics = None, kl_from_clean, prob_diff, own_metric
    return [
        surprisal(model, PAIRS),
        surprisal(model, PAIRS, whole_word=True),
        *(
            patch(model, pairs, Head(1, 2), at="last", unit="raw", metric=metric)
            for pairs in (PAIRS, longer)
            for metric in metrics
        ),
    ]


def attributed(model):
    sites, options = [*model.heads, *model.mlps], {"at": "last", "unit": "raw"}
    return [
        *attribute(model, PAIRS, sites, **options).values(),
        *attribute(model, PAIRS, sites[:2], steps=2, metric=kl_from_clean, **options).values(),
        *sweep(model, PAIRS, sites, top=2, **options).values(),
    ]


def with_edges_cut(model):
    circuit = Circuit(["embed->L0H1k", "L0H1->L2H1v", "L2H1->output", "embed->output"])
    return [ablate(model, PAIRS, keep=circuit, to=to) for to in ("resample", "mean", "zero")]


@pytest.mark.parametrize(
    ("measure", "engine"),
    [
        (scored_over_the_vocabulary, "fast"),
        (attributed, "fast"),
        (attributed, "general"),
        (with_edges_cut, "fast"),
    ],
)
def test_so_it_does_for_metrics_gradients_and_edges(fake, small_gemma, measure, engine):
    on_gpu, on_cpu = (
        by_item(measure(load_model(small_gemma, device=device, dtype="float32", engine=engine)))
        for device in ("cuda:0", "cpu")
    )
    assert on_gpu == pytest.approx(on_cpu, abs=1e-3)
    assert max(map(abs, on_cpu)) > 0.1


@pytest.fixture
def short_search(monkeypatch):
    """Pretend GPUs are slow, and a random model has no small circuit."""
    monkeypatch.setattr("gps_metrics.experiments.circuits.descent._ATTRIBUTION_BATCHES", 2)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "find_circuit: its")
        yield


@pytest.mark.usefixtures("short_search")
@pytest.mark.parametrize("size", [{"edges": 8}, {"nodes": 1}], ids=["edges", "nodes"])
def test_a_search_finds_what_it_finds_on_the_cpu(fake, small_gemma, size):
    on_gpu, on_cpu = (
        find_circuit(load_model(small_gemma, device=at, dtype="float32"), SEARCHED, steps=4, **size)
        for at in ("cuda:0", "cpu")
    )
    assert on_gpu == on_cpu


@pytest.mark.usefixtures("short_search")
def test_a_search_that_runs_short_of_memory_goes_on(fake, small_gemma):
    def search(model):
        return find_circuit(model, SEARCHED, edges=8, steps=2)

    model = load_model(small_gemma, device="cuda:0", dtype="float32")
    ablate(model, SEARCHED[:1], keep=Circuit(["embed->output"]))  # the executors' checks
    gc.collect()
    torch.cuda.reset_peak_memory_stats(0)
    at_rest, with_room = torch.cuda.memory_allocated(0), search(model)
    needed = torch.cuda.max_memory_allocated(0) - at_rest
    with memory_limited(fake, spare=needed / 2):
        assert search(model) == with_room
    # CUDA's allocator holds megabytes in reserve, which may be all that so small a model lacks.
    assert model.backend.runner.memory.tokens_at_once < GPU_TOKENS or not fake


def test_a_seed_gives_the_same_random_weights_as_on_the_cpu(fake, small_gemma):
    on_gpu, on_cpu = (
        load_model(small_gemma, device=device).with_random_weights(3).module.state_dict()
        for device in ("cuda:0", "cpu")
    )
    assert [name for name in on_cpu if not on_gpu[name].cpu().equal(on_cpu[name])] == []


def test_without_room_for_a_second_model_a_null_run_still_has_its_weights(fake, tmp_path):
    tiny_module("llama", hidden_size=512, intermediate_size=8192).save_pretrained(tmp_path)
    model = load_model(tmp_path, word_tokenizer(), device="cuda:0")
    before, size = logit_diff(model, PAIRS).value, size_of(str(tmp_path), torch.float32)
    with memory_limited(fake, spare=size / 2):
        with pytest.raises(CircuitError, match="Use --circuit-null"):
            model.with_random_weights()
        randomise(model.module, "tiny", seed=1)
    assert logit_diff(model, PAIRS).value != pytest.approx(before, abs=0.1)


def test_blame_compares_a_large_matrix_in_little_memory(fake, monkeypatch):
    monkeypatch.setattr("gps_metrics.engine.weights.versions._COUNTED_AT_ONCE", 1 << 16)
    new, old = (tiny_module("llama", vocab_size=400_000) for _ in range(2))
    old.lm_head.weight.data[-5:, :3] += 1
    differences = Differences(new.to("cuda:0"), old)
    with memory_limited(fake, spare=new.lm_head.weight.nbytes / 2):
        assert differences.count({"lm_head.weight": None}) == 15


def test_by_default_it_is_bfloat16_on_the_gpu_and_a_shared_start_is_bit_equal(fake, gemma):
    if not torch.cuda.is_bf16_supported(including_emulation=False):
        pytest.skip("needs a GPU with bfloat16")
    model = load_model(gemma, engine="transformer_lens")
    assert (model.device, model.dtype) == ("cuda:0", "bfloat16")
    pairs = [
        Pair(pair.clean, pair.corrupted, " w1", " w2", positions={"word": 2}) for pair in PAIRS
    ]
    assert [each.largest for each in footprint(model, pairs, model.layers, at="word")] == [0, 0]
    assert (logit_diff(model.with_engine("fast"), pairs) - logit_diff(model, pairs)).largest <= 0.3


def test_a_model_too_large_for_one_card_is_spread(fake, like_27b, on_the_cpu, monkeypatch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    total, free = torch.cuda.mem_get_info(0)[1], int(0.9 * size_of(str(like_27b), torch.float32))
    with monkeypatch.context() as crowded:
        crowded.setattr(torch.cuda, "mem_get_info", lambda device: (free, total))
        crowded.setattr(torch.cuda, "memory_reserved", torch.cuda.memory_allocated)
        model = load_model(like_27b, device="cuda:0,cuda:1", dtype="float32")
    assert model.device == "cuda:0,cuda:1"
    for engine in ENGINES:
        assert every_experiment(model.with_engine(engine)) == pytest.approx(on_the_cpu, abs=1e-3)


def test_skipped_layers_and_edges_may_be_on_several_cards(fake):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")

    def results(module):
        model = load_model(module, word_tokenizer(), engine="general")
        swept = sweep(model, SEARCHED, model.layers[1:], at="last", unit="raw")
        left = ablate(model, SEARCHED, keep=Circuit(["L0H1->L2H0k", "L2H0->output"]))
        return [each.value for each in (*swept.values(), left)]

    first = dict.fromkeys(["model.embed_tokens", "model.rotary_emb", "model.layers.0"], 0)
    later = ["model.layers.1", "model.layers.2", "model.layers.3", "model.norm", "lm_head"]
    spread = dispatch_model(tiny_module("llama"), first | dict.fromkeys(later, 1))
    assert results(spread) == pytest.approx(results(tiny_module("llama")), abs=1e-3)


def test_a_sweep_that_runs_out_of_memory_goes_on_in_smaller_chunks(fake, checkpoint):
    def shifts(model):
        sites = [head.at(index) for head in model.heads for index in range(7)]
        even = [
            Pair(pair.clean, pair.clean.replace("w3", "w5"), " w1", " w2") for pair in PAIRS * 2
        ]
        return [
            value
            for each in sweep(model, even, sites, unit="logits").values()
            for value in each.by_item.values()
        ]

    model = load_model(checkpoint, device="cuda:0", dtype="float32")
    logit_diff(model, PAIRS)  # CUDA's libraries take their workspace on first use
    with memory_limited(fake, spare=20e6):  # a full pack's masks take more
        measured = shifts(model)
    assert 1 < model.backend.runner.memory.tokens_at_once < GPU_TOKENS
    assert measured == pytest.approx(
        shifts(load_model(checkpoint, device="cpu", dtype="float32")), abs=1e-3
    )


def test_when_one_prompt_does_not_fit_the_error_says_so(fake, checkpoint):
    model, long = load_model(checkpoint, device="cuda:0", dtype="float32"), " ".join(["w3"] * 2000)
    logit_diff(model, PAIRS)
    with (
        memory_limited(fake, spare=20e6),
        pytest.raises(CircuitError, match="even one prompt at a time"),
    ):
        logit_diff(model, [Pair(long, None, " w1", " w2")])
    # The next sweep starts at a useful size again.
    assert model.backend.runner.memory.tokens_at_once == GPU_TOKENS


def test_a_model_that_is_let_go_leaves_the_gpu(fake, gemma):
    def use_one():
        model = load_model(gemma, device="cuda:0")
        for engine in ENGINES:
            logit_diff(model.with_engine(engine), PAIRS[:1])
        return torch.cuda.memory_allocated(0)

    use_one()  # CUDA's libraries keep their workspace
    gc.collect()
    before, during = torch.cuda.memory_allocated(0), use_one()
    gc.collect()
    assert torch.cuda.memory_allocated(0) == before < during
