"""A dict whose keys are sites, and can be looked up by their names too."""

from typing import Any, TypeVar

from gps_metrics.data.sites import Site

Result = TypeVar("Result")


class BySite(dict[Any, Result]):
    """A dict from each site, or tuple of sites, to a result. Names serve as keys too."""

    def __missing__(self, key: Any) -> Result:
        matches = self._keys_named(key)
        if len(matches) != 1:
            some = ", ".join(map(name_of, (matches or list(self))[:4]))
            raise KeyError(f"{name_of(key)} names {len(matches)} of the sites here, such as {some}")
        return self[matches[0]]

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key) or len(self._keys_named(key)) == 1

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def _keys_named(self, key: object) -> list[Any]:
        """A site's position need not be named, if that leaves no doubt."""
        name, keys = name_of(key), [each for each in self if not _are_other_sites(each, key)]
        exact = [each for each in keys if name_of(each) == name]
        return exact or [each for each in keys if name_of(each).partition("@")[0] == name]


def _are_other_sites(one: object, other: object) -> bool:
    if isinstance(one, Site) and isinstance(other, Site):
        return one.unique_name != other.unique_name
    return False


def name_of(key: object) -> str:
    """How a key is shown."""
    return " + ".join(map(str, key)) if isinstance(key, tuple) else str(key)
