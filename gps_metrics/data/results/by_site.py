"""A dict whose keys are sites, and can be looked up by their names too."""

from typing import Any, TypeVar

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
        name = name_of(key)
        exact = [each for each in self if name_of(each) == name]
        return exact or [each for each in self if name_of(each).partition("@")[0] == name]


def name_of(key: object) -> str:
    """How a key is sheach."""
    return " + ".join(map(str, key)) if isinstance(key, tuple) else str(key)
