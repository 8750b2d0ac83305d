"""What CUDA does otherwise than a CPU, emulated: its rounding, and its unordered sums."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest
import torch
from support.tiny import WORDS, tiny_model, tiny_module, word_tokenizer
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import DynamicCache

from gps_metrics import Pair, find_circuit, generate, load_model
from gps_metrics.engine.executors import trials

pytestmark = pytest.mark.filterwarnings("ignore::gps_metrics.CircuitWarning")
PROMPTS = ["w3 w4 w5 w6 w7 w8", "w5 w9 w3"]


@pytest.fixture
def deep_gemma(monkeypatch):
    """In bfloat16, with products whose last bits depend on how many rows they have."""

    def by_shape(layer, inputs):
        product = inputs.float() @ layer.weight.float().T
        return (product * (1 + 1e-4 * (inputs[..., 0].numel() % 7))).to(inputs.dtype)

    monkeypatch.setattr(torch.nn.Linear, "forward", by_shape)
    depth = {"num_hidden_layers": 24, "layer_types": ["full_attention"] * 24}
    width = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
    module = tiny_module(
        "gemma3", **depth, **width, initializer_range=0.02, query_pre_attn_scalar=1
    )
    return load_model(module.bfloat16(), word_tokenizer())


def why_slower(model):
    generate(model, PROMPTS, max_tokens=8)
    return model.executors["generation"]


def test_rounding_does_not_cost_generation_its_batches_and_its_cache(deep_gemma, monkeypatch):
    assert why_slower(deep_gemma) is None
    monkeypatch.setattr(trials, "rounding", lambda *_: 0)
    assert why_slower(load_model(deep_gemma.module, deep_gemma.tokenizer)) is not None


def test_a_cache_that_is_wrong_is_still_noticed_and_the_model_says_so(deep_gemma, monkeypatch):
    update = DynamicCache.update

    def forgetful(cache, keys, values, *args, **options):
        all_keys, all_values = update(cache, keys, values, *args, **options)
        return all_keys, all_values.roll(int(keys.shape[2] == 1), dims=2)

    monkeypatch.setattr(DynamicCache, "update", forgetful)
    assert "misreads its own cache" in why_slower(deep_gemma)


class UnorderedSums(TorchDispatchMode):
    """Notes the operations that add floats into one place from several threads at once."""

    def __init__(self):
        super().__init__()
        self.found = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name = operation.overloadpacket.__name__.strip("_")
        accumulates = "index_put" in name and args[3:4] == (True,)
        if (accumulates or name in ("index_add", "scatter_add")) and args[0].is_floating_point():
            ones = torch.ones_like(args[2 if accumulates else 3])
            where = args[1:2] if accumulates else args[1:3]
            counts = operation(torch.zeros_like(args[0]), *where, ones, *[True][:accumulates])
            # Two terms have one sum in either order.
            self.found |= {name} if counts.max() > 2 else set()
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize("size", [{"edges": 20}, {"nodes": 2}], ids=["edges", "nodes"])
@pytest.mark.parametrize("to", ["resample", "mean"])
def test_a_search_adds_nothing_up_in_an_order_that_cuda_leaves_open(size, to, monkeypatch):
    # As in a large model, where a reader needs few of the table's rows.
    monkeypatch.setattr("gps_metrics.engine.executors.edges.stream._SHARE_TO_GATHER", 0.9)
    monkeypatch.setattr("gps_metrics.engine.executors.packed.packing._SUMS_IN_ORDER", ())
    pairs = [Pair(f"{w} w3 w4 w6 w7 w8", f"{w} w3 w4 w5 w9 w6", " w1", " w2") for w in WORDS[10:18]]
    model = tiny_model("gemma3")
    with UnorderedSums() as sums:
        find_circuit(model, pairs, steps=2, to=to, **size)
    assert sums.found == set()
    with UnorderedSums() as control:
        torch.ones(2, requires_grad=True).index_select(0, torch.tensor([0] * 3)).sum().backward()
    assert control.found == {"index_add"}


def test_random_weights_do_not_depend_on_what_another_thread_draws():
    model, is_done = tiny_model("llama"), Event()
    alone = model.with_random_weights().module.state_dict()

    def draw():
        while not is_done.is_set():
            torch.randn(100)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            beside = model.with_random_weights().module.state_dict()
        finally:
            is_done.set()
    torch.testing.assert_close(beside, alone, rtol=0, atol=0)
