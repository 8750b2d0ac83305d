"""One model's executors, each of which is built and checked when it is first needed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from textwrap import shorten
from typing import Any

from gps_metrics.data.errors import CircuitError
from gps_metrics.data.sites import Site
from gps_metrics.engine.anatomy.architecture import blocks_of
from gps_metrics.engine.anatomy.layout import Layout
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.anatomy.user_hooks import hooks_in, hooks_set_aside
from gps_metrics.engine.executors.edges.wiring import Wiring
from gps_metrics.engine.executors.general import GeneralExecutor
from gps_metrics.engine.executors.packed.executor import PackedExecutor, require_unhooked
from gps_metrics.engine.executors.reference import ReferenceExecutor
from gps_metrics.engine.executors.self_check import SelfCheck
from gps_metrics.engine.memory import Memory, is_out_of_memory
from gps_metrics.engine.numerics.settings import eager_attention, measuring, quiet_transformers
from gps_metrics.engine.request import Executor, Prompt, Unsupported

PACKED, GENERAL, REFERENCE = "packed", "general", "reference"
_BUILD: dict[str, Callable[[Any, Layout, Memory], Executor]] = {
    PACKED: PackedExecutor,
    GENERAL: GeneralExecutor,
    REFERENCE: ReferenceExecutor,
}


class Executors:
    """What is known about a model as it is built now. `sample` is a prompt to try it on."""

    def __init__(self, module: Any, name: str, sample: Prompt, memory: Memory) -> None:
        self._module, self._name, self._memory = module, name, memory
        self._sample, self._widths = sample, dict[Site, int]()
        self._parts, self._hooks = _parts_of(module), hooks_in(module)
        with self._trying(with_hooks=False):
            blocks = blocks_of(module)
            self.probe = Probe(module, blocks, sample)
        self.layout = Layout(blocks, self.probe)
        general = GeneralExecutor(module, self.layout, memory)
        self._built: dict[str, Executor] = {GENERAL: general}
        self._self_check = SelfCheck(module, self.layout, self.probe, general, sample)
        # By executor and kind of site (NoneType for the logits): why the check failed, if it did.
        self._faults: dict[str, dict[type, str | None]] = {name: {} for name in _BUILD}

    def is_outdated(self) -> bool:
        """Whether the user has since replaced one of the model's modules or weights."""
        return _parts_of(self._module) != self._parts

    def checked(self, name: str, sites: Sequence[Site]) -> Executor:
        """That executor, if it is right about the logits and about these kinds of site."""
        if name == PACKED:
            require_unhooked(self._module)
        if name == REFERENCE and (hooks := hooks_in(self._module)) != self._hooks:
            # Its twin of the model has copies of the hooks.
            self._built.pop(REFERENCE, None)
            self._hooks, self._faults[REFERENCE] = hooks, {}
        one_of_each_kind = {type(site.host): site.host for site in sites}.values()
        for site in [None, *one_of_each_kind]:
            if fault := self._fault(name, site):
                raise Unsupported(fault)
        return self._built[name]

    @cached_property
    def wiring(self) -> Wiring:
        """The model as a graph of edges, once that is seen to be exact."""
        with self._trying(with_hooks=False):
            wiring = Wiring(self._module, self.layout, self._sample)
            self._self_check.edges(wiring)
        return wiring

    def width_of(self, site: Site) -> int:
        """How many numbers the site has at a token."""
        if site not in self._widths:
            with self._trying(with_hooks=False):
                self._widths[site] = self._self_check.width_of(site)
        return self._widths[site]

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
                self._built[name] = _BUILD[name](self._module, self.layout, self._memory)
            if site is None:
                self._self_check.logits(self._built[name], self._name)
            elif has_peer:
                self._self_check.against_general(self._built[name], site)
            else:
                self._self_check.alone(self._built[name], site)

    @contextmanager
    def _trying(self, with_hooks: bool) -> Iterator[None]:
        """Run code that an unknown model may break in any way, and call that `Unsupported`."""
        module, memory = self._module, self._memory.set_aside()
        hooks = nullcontext() if with_hooks else hooks_set_aside(module)
        try:
            with measuring(module), eager_attention(module), quiet_transformers(), hooks, memory:
                yield
        except (Unsupported, CircuitError):
            raise
        except Exception as error:
            if is_out_of_memory(error):
                raise
            fact = shorten(str(error).strip().partition("\n")[0], 200).rstrip(".")
            raise Unsupported(f"a trial pass fails ({type(error).__name__}: {fact})") from error


def _parts_of(module: Any) -> list[object]:
    return [*module.modules(), *map(id, module.parameters())]
