"""Which tests are claims, what they are called, and the order in which they run."""

import inspect
import re
from collections import Counter, defaultdict
from collections.abc import Generator, Iterator
from itertools import filterfalse
from typing import Any

import pytest

from gps_metrics.data.model_names import slug
from gps_metrics.plugin.claim_state import ClaimState
from gps_metrics.plugin.options import Settings
from gps_metrics.verdicts.record import Chapter, ClaimRecord

KINDS = {
    "instrument": "a claim about the measuring tool, which holds on any causal model",
    "finding": "a claim about how a model works",
    "published": "a claim that a published figure is reproduced",
}
MODEL_PARAMETER = "_circuit_model_name"
CLAIM_FIXTURE = "_circuit_claim"
CLAIM = pytest.StashKey[ClaimState]()


class ClaimCollector:
    """Marks the tests that are claims.

    `claims` are all those in the files that were collected, selected or not, apart from those
    `about_other_models`.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.claims: list[pytest.Item] = []
        self.about_other_models: list[pytest.Item] = []
        self.dropped: dict[str, list[str]] = {}  # for each model, its untested claims
        self._deselected: list[pytest.Item] = []
        self._made: dict[object, list[pytest.Item | pytest.Collector]] = defaultdict(list)

    def claims_of(self, model: str) -> list[ClaimRecord]:
        records = (item.stash[CLAIM].record for item in self.claims)
        return [record for record in records if record.model == model]

    def drop(self, model: str, untested: list[pytest.Item]) -> None:
        """That model's weights turn out to be gone."""
        self.claims = [item for item in self.claims if _model_of(item) != model]
        self.dropped[model] = [item.stash[CLAIM].record.id for item in untested]

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if MODEL_PARAMETER in metafunc.fixturenames and (names := list(self._settings.models)):
            metafunc.parametrize(
                MODEL_PARAMETER, names, ids=_test_id, indirect=True, scope="session"
            )

    @pytest.hookimpl(wrapper=True)
    def pytest_pycollect_makeitem(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        """This sees all of a file's functions and classes, even if the command names only one."""
        made = yield
        self._made[collector] += made if isinstance(made, list) else filter(None, [made])
        return made

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        self._mark(self._with_neighbours(items))
        yield
        self._deselect_other_models(items)
        if any(map(_model_of, self.claims)):
            # Model by model, whatever else is parametrised, so that each is loaded once.
            rank: dict[str | None, int] = {name: n for n, name in enumerate(self._settings.models)}
            items.sort(key=lambda item: rank.get(_model_of(item), -1))

    def _with_neighbours(self, items: list[pytest.Item]) -> list[pytest.Function]:
        """The claims among the items, and the other claims of their files, in the files' order."""
        tests = [item for item in items if isinstance(item, pytest.Function)]
        if not any(map(self._is_claim, tests)):
            return []

        def made_in(parent: object) -> Iterator[pytest.Function]:
            for node in self._made.get(parent, ()):
                if type(node) is pytest.Class and node not in self._made:
                    node.collect()
                yield from [node] if isinstance(node, pytest.Function) else made_in(node)

        files = dict.fromkeys(test.getparent(pytest.Module) for test in tests)
        neighbours = [test for file in files for test in made_in(file)]
        place = {test.nodeid: number for number, test in enumerate(neighbours)}
        selected = {test.nodeid for test in tests}
        others = [test for test in neighbours if test.nodeid not in selected]
        claims = filter(self._is_claim, dict.fromkeys([*tests, *others]))
        return sorted(claims, key=lambda test: place.get(test.nodeid, len(place)))

    def _mark(self, tests: list[pytest.Function]) -> None:
        seen: dict[tuple[str | None, str], str] = {}
        for test in tests:
            record = _blank_record(test)
            if (other := seen.setdefault((record.model, record.id), test.nodeid)) != test.nodeid:
                raise pytest.UsageError(
                    f'{other} and {test.nodeid} are both the claim "{record.id}". '
                    'Rename one, or label it: @pytest.mark.finding("label").'
                )
            test.stash[CLAIM] = ClaimState(record, order=len(seen))
            test.extra_keyword_matches.add(record.id)
            self._settings.baselines.models_with_claims.update(models_claimed(test))
            is_about_another = self._is_about_another_model(test)
            (self.about_other_models if is_about_another else self.claims).append(test)
        own = [test for test in tests if not self._is_about_another_model(test)]
        n_cases = Counter((_model_of(test), _label_of(test)) for test in own)
        for test in own:
            record = test.stash[CLAIM].record
            record.cases = n_cases[record.model, _label_of(test)]
            self._settings.baselines.claim_ids[record.model].append(record.id)

    def group_for_workers(self, *, together: bool) -> None:
        """Have xdist give each model's claims to one worker, or all of them `together`."""
        for test in self.claims:
            if group := "claims" if together else _model_of(test):
                test.add_marker(pytest.mark.xdist_group(_test_id(group)))

    def _is_claim(self, item: pytest.Function) -> bool:
        # Told by our private fixtures: another project may have a `claim` of its own.
        uses_fixtures = {CLAIM_FIXTURE, MODEL_PARAMETER} & set(item.fixturenames)
        kinds = {marker.name for marker in item.iter_markers()} & set(KINDS)
        return bool(uses_fixtures or (kinds and kinds & kinds_that_make_claims(self._settings)))

    def _deselect_other_models(self, items: list[pytest.Item]) -> None:
        self._deselected = list(filter(self._is_about_another_model, items))
        if self._deselected:
            items[:] = filterfalse(self._is_about_another_model, items)
            self._settings.config.hook.pytest_deselected(items=self._deselected)

    def _is_about_another_model(self, item: pytest.Item) -> bool:
        about, model = models_claimed(item), _model_of(item)
        return bool(about and model and not self._settings.models.is_among(model, about))

    def pytest_report_collectionfinish(self, items: list[pytest.Item]) -> list[str]:
        lines = (
            self._settings.models.header()
            if any(map(_model_of, [*items, *self._deselected]))
            else []
        )
        if self._deselected:
            about = sorted({model for item in self._deselected for model in models_claimed(item)})
            lines.append(
                f"Claims about other models, deselected: {len(self._deselected)}"
                f" ({', '.join(about)})"
            )
        return lines


def kinds_that_make_claims(settings: Settings) -> set[str]:
    """All our markers, except that a project which names no model may register one for a purpose of
    its own. There "published", which is a common word, never makes a claim alone.
    """
    registered = [re.split(r"[:(]", line)[0].strip() for line in settings.config.getini("markers")]
    ours = {kind for kind in KINDS if registered.count(kind) == 1} - {"published"}
    return set(KINDS) if settings.models.may_be_any else ours


def models_claimed(item: pytest.Item) -> list[str]:
    return [name for marker in item.iter_markers("circuit_model") for name in marker.args]


def _test_id(model: str) -> str:
    return slug(model).encode("ascii", "replace").decode().replace("?", "_")


def _model_of(item: pytest.Item) -> str | None:
    return item.callspec.params.get(MODEL_PARAMETER) if hasattr(item, "callspec") else None


def _marker_of(item: pytest.Item) -> pytest.Mark | None:
    return next((marker for marker in item.iter_markers() if marker.name in KINDS), None)


def _label_of(item: pytest.Function) -> str:
    if (marker := _marker_of(item)) and (marker.args or marker.kwargs.get("label")):
        return str(marker.args[0] if marker.args else marker.kwargs["label"])
    return f"{item.cls.__name__}.{item.originalname}" if item.cls else item.originalname


def _blank_record(item: pytest.Function) -> ClaimRecord:
    marker, label = _marker_of(item), _label_of(item)
    # Those of its module and its class count too, unless its own marker says otherwise.
    outermost_first = reversed([each for each in item.iter_markers() if each.name in KINDS])
    options = {name: value for each in outermost_first for name, value in each.kwargs.items()}
    for unknown in sorted(set(options) - {"label", "gate", "control"}):
        raise pytest.UsageError(
            f"{item.nodeid}: its marker has no argument {unknown}=. Use label=, gate= or control=."
        )
    model, parameters = _model_of(item), item.callspec.id if hasattr(item, "callspec") else ""
    if model:
        parameters = f"-{parameters}-".replace(f"-{_test_id(model)}-", "-", 1)[1:-1]
    return ClaimRecord(
        id=f"{label}[{parameters}]" if parameters else label,
        title=_title_of(item),
        test=item.nodeid,
        model=model,
        kind=marker.name if marker else "finding",
        group=_group_of(item),
        gate=bool(options.get("gate")),
        control=bool(options.get("control")),
        ordinary=CLAIM_FIXTURE not in item.fixturenames,
    )


def _title_of(item: pytest.Function) -> str:
    """The docstring's first line, with the value of each parameter that it names in braces."""
    first_line = (inspect.getdoc(item.function) or "").partition("\n")[0].rstrip(".")
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return re.sub(r"\{(\w+)\}", lambda slot: str(parameters.get(slot[1], slot[0])), first_line)


def _group_of(item: pytest.Item) -> Chapter | None:
    marker = item.get_closest_marker("circuit_group")
    if marker is None:
        return None
    try:
        return Chapter(**dict(zip(("title", "about"), marker.args, strict=False)), **marker.kwargs)
    except (TypeError, ValueError):
        raise pytest.UsageError(
            f'{item.nodeid}: its circuit_group marker is malformed. Write circuit_group("title",'
            ' about="text").'
        ) from None
