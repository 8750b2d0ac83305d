"""Where gemma-3's real shapes go on pretend hardware, and what a user is told when they cannot."""

from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import transformers as hf
from support.fake_gpus import fake_gpus
from support.tiny import WORDS

from benchmarks.random_gemma import gemma_config
from fixtures.gemma import GEMMA_27B, PARAMETERS_OF_27B, SMALL_SIZES
from fixtures.options import WITHOUT_A_GPU, pytest_circuit_default_models
from gps_metrics import CircuitError, Head, Pair, ablate, load_model
from gps_metrics.engine.executors.packed.unpatched import ActivationCache
from gps_metrics.experiments.harness.values import means
from gps_metrics.loading.hardware import allowed_devices, largest_gpu_bytes
from gps_metrics.loading.placement import place, skeleton_of, weight_bytes
from gps_metrics.plugin.options import SETTINGS

SIGLIP = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
}


@pytest.fixture(scope="module")
def large():
    vision = SIGLIP | {"image_size": 896, "patch_size": 14, "vision_use_head": False}
    return skeleton_of(
        hf.Gemma3Config(text_config=gemma_config("27b"), vision_config=vision), torch.bfloat16
    )


@pytest.mark.parametrize(
    ("shape", "gigabytes"), [("1b", 2.0), ("4b", 7.8), ("12b", 23.5), ("27b", 54.0)]
)
def test_the_shapes_have_the_published_sizes(shape, gigabytes):
    assert (
        round(weight_bytes(skeleton_of(gemma_config(shape), torch.bfloat16)) / 1e9, 1) == gigabytes
    )


def test_the_default_is_chosen_by_the_size_of_27b_with_its_vision_tower(large):
    assert weight_bytes(large) == pytest.approx(2 * PARAMETERS_OF_27B, rel=0.002)


@pytest.mark.parametrize(
    ("cards", "device", "used"),
    [
        ([80], None, {0}),
        ([80, 80], "cuda", {0}),
        ([24, 80], "cuda", {1}),
        ([80, 80], "cuda:1", {1}),
        ([58], None, {0}),
        ([40, 40], None, {0, 1}),
        ([48, 24], None, {0, 1}),
        ([50, 50, 12], None, {0, 1}),
        ([32.5] * 2, None, {0, 1}),
        ([16.5] * 4, None, {0, 1, 2, 3}),
        ([24] * 4, None, {0, 1, 2, 3}),
        ([40] * 4, "cuda:1,cuda:3", {1, 3}),
    ],
)
def test_27b_goes_on_one_card_if_it_can_and_else_on_several(large, cards, device, used):
    with fake_gpus(*(size * 1e9 for size in cards)):
        placed = place("27b", large, allowed_devices(device))
    assert (set(placed.values()) if isinstance(placed, dict) else {placed.index}) == used
    if isinstance(placed, dict):
        assert not any(".self_attn" in name or ".mlp" in name for name in placed), (
            "a layer is split"
        )


@pytest.mark.parametrize(
    ("cards", "device"), [([40], None), ([24, 24], "cuda"), ([40, 80], "cuda:0"), ([55.5], None)]
)
def test_too_little_gpu_memory_gives_the_figures_and_the_remedy(large, cards, device):
    message = (
        rf"27b: its weights take 54.9 GB in bfloat16.* cuda:0 has {cards[0]} GB free.* larger or"
        r" more GPUs"
    )
    with fake_gpus(*(size * 1e9 for size in cards)), pytest.raises(CircuitError, match=message):
        place("27b", large, allowed_devices(device))


def test_too_little_main_memory_does_too(monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=30e9))
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(total=2e9))
    with pytest.raises(
        CircuitError, match=r"has 32 GB\. .* use --circuit-dtype=bfloat16 \(23.5 GB\)"
    ):
        place("12b", skeleton_of(gemma_config("12b"), torch.float32), allowed_devices("cpu"))


def test_a_quantised_model_is_not_refused_for_its_unquantised_size():
    skeleton = skeleton_of(gemma_config("27b", quantization_config={"bits": 4}), torch.bfloat16)
    with fake_gpus(24e9):
        assert place("27b", skeleton, allowed_devices(None)) == torch.device("cuda:0")


def test_a_gpu_that_is_too_full_to_answer_is_passed_over(checkpoint):
    with fake_gpus(0, 1e9):
        assert load_model(checkpoint, device="cuda").device == "cuda:1"
        with pytest.raises(CircuitError, match="out of memory"):
            load_model(checkpoint, device="cuda:0")


@pytest.mark.parametrize("device", ["cuda:2", "cuda:0,cuda:2", "cuda:0,cpu", "cuda:0,", "cuda:0,1"])
def test_a_device_that_is_not_there_is_never_replaced(checkpoint, device):
    with fake_gpus(1e9, 1e9), pytest.raises(CircuitError, match=f'device "{device}" is not usable'):
        load_model(checkpoint, device=device)


@pytest.mark.parametrize(
    ("cards", "options", "gemma"),
    [
        ([80], {}, True),
        ([40, 40], {"device": "cuda"}, True),
        ([48], {}, False),
        ([40, 40], {"device": "cuda:1"}, False),
        ([80], {"device": "cpu"}, False),
        ([80], {"dtype": "float32"}, False),
    ],
)
def test_the_default_is_gemma_where_the_gpus_can_hold_27b(cards, options, gemma):
    with fake_gpus(*(size * 1e9 for size in cards)):
        models, _ = pytest_circuit_default_models(SimpleNamespace(stash={SETTINGS: options}))
    assert models == ([*SMALL_SIZES, GEMMA_27B] if gemma else [WITHOUT_A_GPU])


def test_a_suite_can_ask_for_the_largest_gpu():
    with fake_gpus(24e9, 80e9):
        assert largest_gpu_bytes() == 80e9


@pytest.mark.parametrize("call", ["get_device_properties", "is_bf16_supported", "current_device"])
def test_a_broken_driver_leaves_the_stand_in_as_the_default(monkeypatch, call):
    def broken(*_, **__):
        raise RuntimeError("CUDA driver initialization failed")

    with fake_gpus(80e9), monkeypatch.context() as patched:
        patched.setattr(torch.cuda, call, broken)
        assert pytest_circuit_default_models(SimpleNamespace(stash={SETTINGS: {}}))[0] == [
            WITHOUT_A_GPU
        ]


CUBLAS = RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`")


def test_cublas_running_out_of_memory_is_not_blamed_on_the_model(checkpoint, monkeypatch):
    def ablated_despite(error):
        monkeypatch.setattr(ActivationCache, "_compute", mock.Mock(side_effect=error))
        model = load_model(checkpoint)
        ablate(model, [Pair("w3 w4", None, " w1", " w2")], Head(1, 0), at="last")
        return model

    with pytest.raises(CircuitError, match="too little memory"):
        ablated_despite(CUBLAS)
    assert "RuntimeError: mine" in ablated_despite(RuntimeError("mine")).executors["general"]


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), CUBLAS])
def test_an_item_that_is_read_again_counts_once_in_a_mean(checkpoint, monkeypatch, error):
    model, heads = load_model(checkpoint, dtype="float32"), [Head(1, 0), Head(2, 1)]
    pairs = [Pair(f"w3 {word} w5", "w3 w6 w5", " w1", " w2") for word in WORDS[10:13]]
    expected = ablate(model, pairs, heads, at="last", to="mean").by_item
    read, calls = means.read_all, iter(range(1000))

    def short_of_memory_once(*args):
        if next(calls) == 1:  # the first layer has been read
            raise error
        return read(*args)

    monkeypatch.setattr(means, "read_all", short_of_memory_once)
    assert ablate(model, pairs, heads, at="last", to="mean").by_item == pytest.approx(
        expected, abs=1e-4
    )
    assert next(calls) > 2
