"""One model's executors, each of which is built and checked when it is first needed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from typing import Any

from torch import Tensor

from gps_metrics.data.sites import Flow, InHead, Site
from gps_metrics.engine.anatomy.architecture import blocks_of
from gps_metrics.engine.anatomy.layout import Layout, Place, Stage
from gps_metrics.engine.anatomy.probe import Probe
from gps_metrics.engine.anatomy.stored_weights import require_unquantised
from gps_metrics.engine.anatomy.user_hooks import (
    has_own_attention,
    hooks_in,
    hooks_set_aside,
    users_modules,
)
from gps_metrics.engine.executors.edges.executor import EdgeExecutor
from gps_metrics.engine.executors.general.executor import GeneralExecutor
from gps_metrics.engine.executors.general.forward_pass import kernel_of
from gps_metrics.engine.executors.general.shortcuts import ShortcutTrials
from gps_metrics.engine.executors.model_key import checksum
from gps_metrics.engine.executors.packed.executor import PackedExecutor, require_unhooked
from gps_metrics.engine.executors.quantised_layers import (
    check_rounding_across_tokens,
    require_true_gradients,
)
from gps_metrics.engine.executors.reference import ReferenceExecutor
from gps_metrics.engine.executors.self_check import SelfCheck, in_trial
from gps_metrics.engine.executors.trials import Evidence, Trials, trying
from gps_metrics.engine.memory import Memory
from gps_metrics.engine.numerics.settings import eager_attention, measuring
from gps_metrics.engine.request import Executor, Prompt, Unsupported, Whole
from gps_metrics.engine.weights.parts import WeightParts

PACKED, GENERAL, EDGES, REFERENCE = "packed", "general", "edges", "reference"
# An executor's name, and the key of one of its trials.
Check = tuple[str, object]


class Executors:
    """What is known about a model as it is built now. `sample` is a prompt to try it on."""

    def __init__(self, module: Any, name: str, sample: Prompt, memory: Memory) -> None:
        self._module, self._name, self._sample, self._memory = module, name, sample, memory
        self._samples: dict[Place, Tensor] = {}
        self._by_index: dict[type[Site], set[Place]] = {}
        with self._trying():
            blocks = blocks_of(module)
            self.probe = Probe(module, blocks, sample)
            check_rounding_across_tokens(module, name)
        self.layout = Layout(blocks, self.probe)
        self.shortcut_trials = trials = ShortcutTrials(module, self.layout, self.probe, sample)
        self.of_generation = Evidence()
        self._builders: dict[str, Callable[[Any, Layout, Memory], Executor]] = {
            PACKED: PackedExecutor,
            GENERAL: partial(GeneralExecutor, trials=trials),
            EDGES: partial(EdgeExecutor, trials=trials, sample=sample),
            REFERENCE: ReferenceExecutor,
        }
        self._built: dict[str, Executor] = {}
        # Shortcuts have trials of their own, and one that fails is no reason to refuse a model.
        self._in_full = GeneralExecutor(module, self.layout, memory)
        self._self_check = SelfCheck(module, self.layout, self.probe, self._in_full, sample)
        self._checks: dict[str, Trials] = defaultdict(Trials)  # by executor
        self._copied_by_reference: object = None

    def checked(self, name: str, sites: Sequence[Site]) -> Executor:
        """That executor, if it is right about the logits and about these kinds of site."""
        self._self_check.forget_passes()
        if name != GENERAL:
            require_unquantised(self._module)
        if name in (PACKED, EDGES):
            require_unhooked(self._module)
        # Those would put their own function in its place.
        steps_in = name == REFERENCE or any(isinstance(_plain(x), InHead | Flow) for x in sites)
        if steps_in and has_own_attention(self._module):
            raise Unsupported("it has an attention function of your own")
        if name == REFERENCE:
            self._drop_outdated_reference()
        self._checks[name].require("logits", partial(self._check_logits, name))
        # The edge executor reads and edits sites by the general one's own code.
        owner = GENERAL if name == EDGES else name
        for kind, site in {type(site): site for site in map(_plain, sites)}.items():
            self._checks[owner].require(kind, partial(self._check_site, owner, site))
        return self._executor(name)

    @property
    def passed(self) -> set[Check]:
        """The checks that say something of other weights too.

        With a module of the user's there are none, since its numbers may decide what it does.
        """
        if any(True for _ in users_modules(self._module)):
            return set()
        return {(name, key) for name, trials in self._checks.items() for key in trials.passed}

    def trust(self, checks: Iterable[Check]) -> None:
        """Leave out those checks, which the same modules have `passed` with other weights."""
        for name, key in checks:
            self._checks[name].trust(key)

    def require_eager_attention(self) -> None:
        """After `checked`: raise `Unsupported` unless eager attention can stand in for its own."""

        def check() -> None:
            with self._trying(is_eager=False):
                self._self_check.eager_attention()

        if (kernel := kernel_of(self._module)) != "eager":
            self._checks[GENERAL].require(("eager attention for", kernel), check)

    def require_gradients(self) -> None:
        """Raise `Unsupported` unless gradients pass rightly through its quantised layers."""

        def check() -> None:
            with self._trying(), measuring(self._module, gradients=True):
                require_true_gradients(self._module)

        self._checks[GENERAL].require("gradients", check)

    def sample_of(self, site: Site) -> Tensor:
        """The site's activations in the sample prompt, as [token, feature]."""
        place = self.layout.address(in_trial(_plain(site))).place
        if place not in self._samples:
            with self._trying():
                self._samples |= self._self_check.samples(_plain(site))
        return self.layout.address(site).read(self._samples[place], slice(None))

    def tie_to_index(self, site: Site) -> str | None:
        """Why the site's activations would mean something else at another token index, if so."""
        place, plain = self.layout.address(site).place, _plain(site)
        if place.stage == Stage.PATTERNS:
            return "has a weight for each token up to its own"
        if place.stage != Stage.HEAD_INPUTS:
            return None
        if type(plain) not in self._by_index:
            with self._trying():
                self._by_index[type(plain)] = self._self_check.places_by_index(plain)
        is_tied = place in self._by_index[type(plain)]
        return "has its token's index in it, as by a rotary embedding" if is_tied else None

    @cached_property
    def weight_parts(self) -> WeightParts:
        """Which weights are whose."""
        return WeightParts(self._module, self.layout.blocks, self._sample, self._trying)

    def _drop_outdated_reference(self) -> None:
        """Its copy of the model has copies of the hooks, and of any fused weights."""
        copied = hooks_in(self._module), checksum(self._module)
        if copied != self._copied_by_reference:
            self._built.pop(REFERENCE, None)
            self._checks.pop(REFERENCE, None)
            self._copied_by_reference = copied

    def _check_logits(self, name: str) -> None:
        """Hold that executor to the model's own pass."""
        executor = self._to_check(name)
        with self._trying(with_hooks=name == REFERENCE):
            self._self_check.logits(executor, self._name)
            if isinstance(executor, EdgeExecutor):
                self._self_check.edges(executor)

    def _check_site(self, name: str, site: Site) -> None:
        """Against the general executor, where that is another one and is right about such sites."""
        of_general = partial(self._check_site, GENERAL, site)
        has_peer = name != GENERAL and self._checks[GENERAL].fault(type(site), of_general) is None
        check = self._self_check.against_general if has_peer else self._self_check.alone
        with self._trying(with_hooks=name == REFERENCE):
            check(self._to_check(name), site)

    def _to_check(self, name: str) -> Executor:
        return self._in_full if name == GENERAL else self._executor(name)

    def _executor(self, name: str) -> Executor:
        if name not in self._built:
            with self._trying(with_hooks=name == REFERENCE):
                self._built[name] = self._builders[name](self._module, self.layout, self._memory)
        return self._built[name]

    @contextmanager
    def _trying(self, with_hooks: bool = False, is_eager: bool = True) -> Iterator[None]:
        """`trying`, without kept passes or the user's hooks.

        TransformerLens replaces some modules, so it is tried `with_hooks`, to see it honour them.
        """
        module = self._module
        hooks = nullcontext() if with_hooks else hooks_set_aside(module)
        kernel = eager_attention(module) if is_eager else nullcontext()
        with trying(), measuring(module), kernel, hooks, self._memory.set_aside():
            yield


def _plain(site: Site) -> Site:
    """A site of the kind that a direction, a feature or a `Whole` is of."""
    host = site.host
    return host.first_part if isinstance(host, Whole) else host
