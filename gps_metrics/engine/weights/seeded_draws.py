"""Random numbers that depend on a seed alone: not on the device, the dtype or other threads."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gps_metrics.data.errors import CircuitError

# Each block has a generator of its own, so that all the cores can draw a large model's weights.
_BLOCK = 1 << 22


class SeededDraws(TorchDispatchMode):
    """Within this block, this thread's normal and uniform draws come from `seed`.

    transformers initialises weights from torch's global generator, and takes no other.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seeds = np.random.SeedSequence(seed % 2**64)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        options, name = kwargs or {}, operation.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded not in operation.tags:
            return operation(*args, **options)
        if name in ("normal_", "uniform_"):
            return (self._normal if name == "normal_" else self._uniform)(*args)
        if name in ("randn", "rand", "randn_like", "rand_like"):
            empty = torch.empty_like if name.endswith("_like") else torch.empty
            return (self._normal if "randn" in name else self._uniform)(empty(*args, **options))
        raise CircuitError(
            f"This architecture draws its first weights with torch's {name}, which cannot be seeded"
            " here. Build a random model with from_config, and pass that to load_model."
        )

    def _normal(self, target: Tensor, mean: float = 0, std: float = 1) -> Tensor:
        return self._fill(target, "standard_normal", shift=mean, scale=std)

    def _uniform(self, target: Tensor, low: float = 0, high: float = 1) -> Tensor:
        return self._fill(target, "random", shift=low, scale=high - low)

    def _fill(self, target: Tensor, distribution: str, shift: float, scale: float) -> Tensor:
        values = np.empty(target.numel(), dtype=np.float32)
        blocks = np.split(values, range(_BLOCK, len(values), _BLOCK))

        def draw(block: Any, seed: np.random.SeedSequence) -> None:
            getattr(np.random.default_rng(seed), distribution)(dtype=np.float32, out=block)
            block *= scale
            block += shift

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(draw, blocks, self._seeds.spawn(len(blocks))))
        return target.copy_(torch.from_numpy(values).view(target.shape).to(target.dtype))
