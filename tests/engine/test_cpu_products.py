"""The faster routes for matrix products on a CPU."""

import pytest
import torch

from gps_metrics.engine.numerics import cpu_products


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_cpu_products_equal_torchs_own(dtype, monkeypatch):
    monkeypatch.setattr(cpu_products, "HAS_BFLOAT16", False)
    monkeypatch.setattr(cpu_products, "_WIDENED_AT_ONCE", 256 * 100)
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(256, 320, dtype=dtype), torch.randn(1, 7, 256, dtype=dtype)
    with torch.no_grad():
        expected = layer(inputs)
        as_gpt2_does = layer.bias, inputs[0], layer.weight.T
        with cpu_products.CpuProducts():
            torch.testing.assert_close(layer(inputs), expected)
            torch.testing.assert_close(torch.addmm(*as_gpt2_does), expected[0])


@pytest.mark.skipif(
    not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN"
)
@pytest.mark.parametrize(
    ("sliced", "transposed", "default_is_faster", "through_onednn"),
    [
        (False, False, False, True),
        (False, False, True, True),
        (False, True, False, True),
        (False, True, True, False),
        (True, False, False, False),
        (True, True, False, False),
    ],
)
def test_onednn_gets_only_the_layouts_that_it_is_fast_on(
    sliced, transposed, default_is_faster, through_onednn, monkeypatch
):
    monkeypatch.setattr(cpu_products, "_ONEDNN_FOR_TRANSPOSED", not default_is_faster)
    products, product = [], torch.ops.mkldnn._linear_pointwise
    monkeypatch.setattr(
        torch.ops.mkldnn, "_linear_pointwise", lambda *args: products.append(args) or product(*args)
    )
    torch.manual_seed(0)
    stored, inputs = torch.randn(256, 768 if sliced else 256)[:, :256], torch.randn(1, 7, 256) / 16
    weight = torch.nn.Parameter(stored.T if transposed else stored)
    with torch.no_grad():
        expected = torch.nn.functional.linear(inputs, weight)
        with cpu_products.CpuProducts():
            torch.testing.assert_close(torch.nn.functional.linear(inputs, weight), expected)
    assert bool(products) == through_onednn
