"""Pretend CUDA GPUs, a test double. Tensors stay on the CPU, but each says that it is on a card.

As on real ones, an operation that mixes devices raises, and so does an allocation beyond a card's
memory. It says nothing of CUDA's kernels, rounding or speed. As a plugin: FAKE_GPUS=1e9,1e9 pytest
-p support.fake_gpus.
"""

import os
import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}
# Most calls only ask for one of these, which have nothing to do with the device.
OF_SHAPE_OR_TYPE = {"shape", "dtype", "ndim", "size", "dim", "requires_grad", "is_floating_point"}


class FakeGpus(TorchFunctionMode):
    def __init__(self, capacities):
        super().__init__()
        self.capacity = list(capacities)
        self.used = [0] * len(capacities)
        self.peak = [0] * len(capacities)
        self.current = 0
        self.faults = {}  # by a function's name, what a card makes of its right result

    def index(self, device=None):
        index = device if isinstance(device, int) or device is None else torch.device(device).index
        if (index or 0) >= len(self.used):
            raise RuntimeError("CUDA error: invalid device ordinal")
        return self.current if index is None else index

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in OF_SHAPE_OR_TYPE:
            return func(*args, **kwargs)
        if name in ("device", "is_cpu", "is_cuda") and func is not torch.device:
            device = _device_of(args[0])
            return device if name == "device" else device.type == name.removeprefix("is_")
        if func is torch.device and args and isinstance(args[0], int):
            return torch.device("cuda", args[0])
        if func in (Tensor.to, Tensor.cpu):
            return self._move(*args, **kwargs) if func is Tensor.to else self._move(args[0], CPU)

        if func is torch.autograd.grad:  # a graph may span devices
            gradients = func(*args, **kwargs)
            for gradient, leaf in zip(gradients, _tensors_in([args[1]]), strict=True):
                if gradient is not None:
                    self._put(gradient, _device_of(leaf))
            return gradients

        operands = list(_tensors_in((args, kwargs)))
        devices = {at for x in operands if (at := _device_of(x)) != CPU or x.ndim}
        # Indices, and what is assigned to a slice, may be on the CPU.
        if name in ("__getitem__", "__setitem__"):
            devices = devices - {CPU} | {_device_of(args[0])}
        if len(devices) > 1 and name not in MAY_MIX:
            raise RuntimeError(
                f"Expected all tensors to be on the same device in {name}, but found {devices}"
            )
        target = _device_of(operands[0]) if name in MAY_MIX else next(iter(devices), CPU)
        if kwargs.get("device") is not None and name != "_parse_to":
            target = self._named(kwargs["device"])
            kwargs["device"] = CPU if target.type == "cuda" else target
        result = func(*args, **kwargs)
        if target.type == "cuda" and name in self.faults:
            result = self.faults[name](result)
        for tensor in _tensors_in([result]):
            self._put(tensor, target)
        return result

    def _named(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", self.index(device)) if device.type == "cuda" else device

    def _move(self, tensor, *args, device=None, dtype=None, copy=False, **_):
        for argument in args:
            if isinstance(argument, Tensor):
                device, dtype = _device_of(argument), argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif not isinstance(argument, bool | None):
                device = argument
        target = _device_of(tensor) if device is None else self._named(device)
        real = CPU if target.type == "cuda" else target
        moved = tensor.to(real, dtype or tensor.dtype, copy=copy or target != _device_of(tensor))
        self._put(moved, target)
        return moved

    def _put(self, tensor, device):
        if device.type != "cuda" or _device_of(tensor) != CPU:
            return
        storage, card = tensor.untyped_storage(), device.index
        if self.used[card] + storage.nbytes() > self.capacity[card]:
            raise torch.OutOfMemoryError(f"CUDA out of memory on {device}")
        storage.fake_device = device
        self._count(card, storage.nbytes())
        weakref.finalize(storage, self._count, card, -storage.nbytes())

    def _count(self, card, size):
        self.used[card] += size
        self.peak[card] = max(self.peak[card], self.used[card])

    def reset_peak(self, device=None):
        self.peak[self.index(device)] = self.used[self.index(device)]

    @contextmanager
    def on(self, device):
        before, self.current = self.current, self.current if device == -1 else self.index(device)
        yield
        self.current = before


def _tensors_in(values):
    """As torch's `tree_leaves`, in a fraction of the time."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors_in(value)
        elif isinstance(value, dict):
            yield from _tensors_in(value.values())


def _device_of(tensor):
    return (
        tensor.device
        if tensor.is_mkldnn
        else getattr(tensor.untyped_storage(), "fake_device", tensor.device)
    )


@contextmanager
def fake_gpus(*capacities):
    """Cards with that many bytes each."""
    import gps_metrics.loading.load  # noqa: F401 (what these libraries learn on import should be the truth)

    gpus = FakeGpus(capacities)

    def free_and_total(device=None):
        card = gpus.index(device)
        if not gpus.capacity[card]:
            raise RuntimeError("CUDA error: out of memory")
        return int(gpus.capacity[card] - gpus.used[card]), int(gpus.capacity[card])

    cuda = {
        "is_available": lambda: True,
        "is_bf16_supported": lambda **_: True,
        "is_current_stream_capturing": lambda: False,
        "device_count": lambda: len(capacities),
        "current_device": lambda: gpus.current,
        "device": gpus.on,
        "get_device_name": lambda device=None: "a fake GPU",
        "get_device_properties": lambda device: SimpleNamespace(
            total_memory=free_and_total(device)[1]
        ),
        "mem_get_info": free_and_total,
        "memory_allocated": lambda device=None: gpus.used[gpus.index(device)],
        "memory_reserved": lambda device=None: gpus.used[gpus.index(device)],
        "max_memory_allocated": lambda device=None: gpus.peak[gpus.index(device)],
        "reset_peak_memory_stats": gpus.reset_peak,
        "empty_cache": lambda: None,
        "synchronize": lambda device=None: None,
    }
    with ExitStack() as undo:
        undo.enter_context(mock.patch.multiple(torch.cuda, **cuda))
        undo.enter_context(
            mock.patch("torch.accelerator.current_accelerator", return_value=torch.device("cuda"))
        )
        stream = SimpleNamespace(is_capturing=lambda: False)  # optimisers ask
        undo.enter_context(mock.patch("torch.accelerator.current_stream", return_value=stream))
        # It takes for granted that a card has gigabytes.
        undo.enter_context(
            mock.patch("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)
        )
        # The mode holds in this thread alone.
        undo.enter_context(mock.patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))
        yield undo.enter_context(gpus)


def pytest_load_initial_conftests(early_config):
    undo = ExitStack()
    undo.enter_context(fake_gpus(*map(float, os.environ["FAKE_GPUS"].split(","))))
    early_config.add_cleanup(undo.close)
