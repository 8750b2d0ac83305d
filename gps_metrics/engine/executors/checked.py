"""One model's executors, each of which is built and checked when it is first needed."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from textwrap import shorten
from typing import Any

from torch import Tensor

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import HeadInput, Site
from gps_metrics.engine.anatomy.architecture import blocks_of
from gps_metrics.engine.anatomy.layout import Layout, Place
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.anatomy.stored_weights import first_quantised_part, require_unquantised
from gps_metrics.engine.anatomy.user_hooks import (
    has_own_attention,
    hooks_in,
    hooks_set_aside,
    users_modules,
)
from gps_metrics.engine.executors.edges.executor import EdgeExecutor
from gps_metrics.engine.executors.general.executor import GeneralExecutor
from gps_metrics.engine.executors.general.forward_pass import kernel_of
from gps_metrics.engine.executors.general.shortcuts import Trials
from gps_metrics.engine.executors.packed.executor import PackedExecutor, require_unhooked
from gps_metrics.engine.executors.piecewise import PiecewiseExecutor
from gps_metrics.engine.executors.reference import ReferenceExecutor
from gps_metrics.engine.executors.self_check import SelfCheck
from gps_metrics.engine.memory import Memory, is_out_of_memory
from gps_metrics.engine.numerics.checksum import checksum
from gps_metrics.engine.numerics.quantised_layers import (
    check_rounding_across_tokens,
    require_true_gradients,
)
from gps_metrics.engine.numerics.settings import eager_attention, measuring, quiet_transformers
from gps_metrics.engine.request import Executor, Prompt, Unsupported, Whole
from gps_metrics.engine.weights.parts import WeightParts

PACKED, GENERAL, EDGES, REFERENCE = "packed", "general", "edges", "reference"
PIECEWISE = "piecewise"


class Executors:
    """What is known about a model as it is built now. `sample` is a prompt to try it on."""

    def __init__(self, module: Any, name: str, sample: Prompt, memory: Memory) -> None:
        self._module, self._name, self._sample, self._memory = module, name, sample, memory
        self._samples: dict[Place, Tensor] = {}
        self._kernels_like_eager = {"eager"}
        with self._trying(with_hooks=False):
            blocks = blocks_of(module)
            self.probe = Probe(module, blocks, sample)
            check_rounding_across_tokens(module, name)
        # Only now, since a quantiser may unpack its weights in the first pass.
        self._build, self._copied = _build_of(module), object()
        self._gradients_unchecked = first_quantised_part(module) is not None
        self.layout = Layout(blocks, self.probe)
        self.trials = Trials(module, self.layout, self.probe, sample)
        self._builders: dict[str, Callable[[Any, Layout, Memory], Executor]] = {
            PACKED: PackedExecutor,
            GENERAL: partial(GeneralExecutor, trials=self.trials),
            PIECEWISE: PiecewiseExecutor,
            EDGES: partial(EdgeExecutor, trials=self.trials, sample=sample),
            REFERENCE: ReferenceExecutor,
        }
        self._built: dict[str, Executor] = {}
        # Shortcuts have trials of their own, and one that fails is no reason to refuse a model.
        self._in_full = GeneralExecutor(module, self.layout, memory)
        self._self_check = SelfCheck(module, self.layout, self.probe, self._in_full, sample)
        # By executor and kind of site (NoneType for the logits): why the check failed, if it did.
        self._faults: dict[str, dict[type, str | None]] = defaultdict(dict)

    def is_outdated(self) -> bool:
        """Whether the user has since changed what the checks and trials depend on."""
        return _build_of(self._module) != self._build

    def checked(self, name: str, sites: Sequence[Site]) -> Executor:
        """That executor, if it is right about the logits and about these kinds of site."""
        if name != GENERAL:
            require_unquantised(self._module)
        if name in (PACKED, PIECEWISE, EDGES):
            require_unhooked(self._module)
        # Those would put their own function in its place.
        steps_in = name == REFERENCE or any(isinstance(site.host, HeadInput) for site in sites)
        if steps_in and has_own_attention(self._module):
            raise Unsupported("it has an attention function of your own")
        if name == REFERENCE:
            self._drop_outdated_twin()
        one_of_each_kind = {type(site): site for site in map(_plain, sites)}.values()
        for site in [None, *one_of_each_kind]:
            # These two read and edit sites by the general executor's own code.
            by_general = site and name in (EDGES, PIECEWISE)
            if fault := self._fault(GENERAL if by_general else name, site):
                raise Unsupported(fault)
        return self._built[name]

    def require_eager_attention(self) -> None:
        """Raise `Unsupported` unless eager attention can stand in for the kernel that it has."""
        kernel = kernel_of(self._module)
        if kernel not in self._kernels_like_eager:
            with self._trying(with_hooks=False, is_eager=False):
                self._self_check.eager_attention()
            self._kernels_like_eager.add(kernel)

    def require_gradients(self) -> None:
        """Raise `Unsupported` unless gradients pass rightly through its quantised layers."""
        if self._gradients_unchecked:
            with self._trying(with_hooks=False), measuring(self._module, gradients=True):
                require_true_gradients(self._module)
            self._gradients_unchecked = False

    def sample_of(self, site: Site) -> Tensor:
        """The site's activations in the sample prompt, as [token, feature]."""
        tap = self.layout.tap(site)
        if tap.place not in self._samples:
            with self._trying(with_hooks=False):
                self._samples |= self._self_check.samples(_plain(site))
        return tap.read(self._samples[tap.place], slice(None))

    @cached_property
    def weight_parts(self) -> WeightParts:
        """Which weights are whose."""
        trying = partial(self._trying, with_hooks=False)
        return WeightParts(self._module, self.layout.blocks, self._sample, trying)

    def _drop_outdated_twin(self) -> None:
        """The reference's twin of the model has copies of the hooks, and of any fused weights."""
        copied = hooks_in(self._module), checksum(self._module)
        if copied != self._copied:
            self._built.pop(REFERENCE, None)
            self._copied, self._faults[REFERENCE] = copied, {}

    def _fault(self, name: str, site: Site | None) -> str | None:
        """What is wrong with that executor's logits or, given a site, with sites of that kind."""
        faults, kind = self._faults[name], type(site)
        if kind not in faults:
            try:
                self._check(name, site)
                faults[kind] = None
            except Unsupported as cause:
                faults[kind] = str(cause)
        return faults[kind]

    def _check(self, name: str, site: Site | None) -> None:
        has_peer = site and name != GENERAL and not self._fault(GENERAL, site)
        # TransformerLens replaces some modules, so it must be seen to honour the user's hooks.
        with self._trying(with_hooks=name == REFERENCE):
            if name not in self._built:
                self._built[name] = self._builders[name](self._module, self.layout, self._memory)
            executor = self._in_full if name == GENERAL else self._built[name]
            if site is None:
                self._self_check.logits(executor, self._name)
                if isinstance(executor, EdgeExecutor):
                    self._self_check.edges(executor)
            elif has_peer:
                self._self_check.against_general(executor, site)
            else:
                self._self_check.alone(executor, site)

    @contextmanager
    def _trying(self, with_hooks: bool, is_eager: bool = True) -> Iterator[None]:
        """Run code that an unknown model may break in any way, and call that `Unsupported`."""
        module, memory = self._module, self._memory.set_aside()
        hooks = nullcontext() if with_hooks else hooks_set_aside(module)
        kernel = eager_attention(module) if is_eager else nullcontext()
        try:
            with measuring(module), kernel, quiet_transformers(), hooks, memory:
                yield
        except (Unsupported, CircuitError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fact = shorten(str(error).strip().partition("\n")[0], 200).rstrip(".")
            raise Unsupported(f"a trial pass fails ({type(error).__name__}: {fact})") from error


def _plain(site: Site) -> Site:
    """A site of the kind that a direction, a feature or a `Whole` is of."""
    host = site.host
    return host.first_part if isinstance(host, Whole) else host


def _build_of(module: Any) -> list[object]:
    """Its modules, which tensors its weights are, its config, and all of the user's own modules.

    Such a module may do nothing at first, and then depend on a token's place in the pass.
    """
    config = vars(module.config.get_text_config())
    # The private settings have the attention kernel, which the trials tell apart themselves.
    settings = {name: repr(value) for name, value in config.items() if not name.startswith("_")}
    of_the_users = [] if first_quantised_part(module) else map(checksum, users_modules(module))
    return [*module.modules(), *map(id, module.parameters()), settings, *of_the_users]
