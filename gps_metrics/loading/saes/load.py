"""From a folder, a Hub id or an object to an SAE."""

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath
from textwrap import shorten
from typing import Any

import torch
from huggingface_hub import list_repo_files, snapshot_download

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.model_names import is_path, split_revision
from gps_metrics.data.sites import HeadInput, InSite, Site, as_sites
from gps_metrics.engine.saes.autoencoders import Sae, StoredSae
from gps_metrics.engine.saes.wrapped import WrappedSae
from gps_metrics.loading.saes.formats import FORMATS
from gps_metrics.loading.saes.hook_names import site_named

_FILES = {name for weights, (config, _) in FORMATS.items() for name in (weights, config)}


@torch.inference_mode(False)  # so that gradients can pass through its weights
def load_sae(
    source: str | Path | Any, site: Site | str | None = None, *, centred: bool | None = None
) -> Sae:
    """A sparse autoencoder, whose features are sites: `Feature(sae, 161)`, or `sae.features`.

    Its first experiment on a model warns if it reconstructs its site badly there.

    Args:
        source: a folder that SAELens or sparsify wrote, or one of Gemma Scope 2's. On the Hub that
            is `owner/repository/folder`, with any `@revision`. Or any object whose `encode` and
            `decode` take and give a tensor with a row for each token.
        site: what it encodes; by default, what its files say. An object needs one. Of several
            folders that are named for their layers, it chooses one.
        centred: whether it was trained on activations less each token's own mean, as
            TransformerLens gives GPT-2's. By default, what its files say.
    """
    asked = None if site is None else _as_host(site)
    if not isinstance(source, str | Path):
        return _wrapped(source, asked, centred)

    name = str(source)
    is_local = isinstance(source, Path) or is_path(name)
    folder = _on_disk(name, asked) if is_local else _from_the_hub(name, asked)
    weights_file = next(name for name in FORMATS if (folder / name).is_file())
    config_file, read = FORMATS[weights_file]
    weights, encoding, hook, head = read(folder / config_file, folder / weights_file)
    encoding = encoding if centred is None else replace(encoding, centred=centred)
    return StoredSae(name, _site_of(name, asked, hook, head), weights, encoding)


def _as_host(site: Site | str) -> Site:
    host, *others = as_sites(site)
    if others or isinstance(host, InSite | HeadInput) or host.position is not None:
        raise CircuitError(
            f"site={site} is not what an SAE encodes. Give one plain site without a position, such"
            " as ResidPost(8)."
        )
    return host


def _wrapped(inner: Any, site: Site | None, centred: bool | None) -> Sae:
    kind = type(inner).__name__
    if not all(callable(getattr(inner, name, None)) for name in ("encode", "decode")):
        raise CircuitError(
            f"load_sae() got a {kind}. Pass a folder, a Hub id or an object with encode and decode."
        )
    if site is None or centred is not None:
        raise CircuitError(
            f"{kind}: an object needs site=, such as ResidPost(8), and takes no centred=. Centre"
            " its input in its own encode."
        )
    metadata = getattr(getattr(inner, "cfg", None), "metadata", None)  # as SAELens has it
    hook, head = (getattr(metadata, name, None) for name in ("hook_name", "hook_head_index"))
    return WrappedSae(inner, _site_of(kind, site, str(hook), head))


def _site_of(name: str, asked: Site | None, hook: str, head: int | None) -> Site:
    named = site_named(hook, head)
    if (site := asked or named) is None:
        raise CircuitError(
            f"{name}: its files name no site that is known here ({hook!r}). Pass site=, such as"
            " ResidPost(8)."
        )
    if asked and named and asked != named:
        message = (
            f'{name}: it was trained on "{hook}", which is {named} here, and is used on {asked}.'
            " Give it its own site, unless that is meant."
        )
        warnings.warn(message, CircuitWarning, stacklevel=2)
    return site


def _on_disk(name: str, site: Site | None) -> Path:
    root = Path(name).expanduser().absolute()
    if not root.is_dir():
        raise CircuitError(
            f"{name}: there is no such folder. Pass the one that has the SAE's files."
        )
    files = (file.relative_to(root).as_posix() for file in root.rglob("*.safetensors"))
    return root / _folder_among(files, site, name)


def _from_the_hub(name: str, site: Site | None) -> Path:
    location, revision = split_revision(name)
    parts = PurePosixPath(location).parts
    repository, inside = "/".join(parts[:2]), PurePosixPath(*parts[2:])

    def downloaded(folder: PurePosixPath) -> Path:
        wanted = [str(folder / file) for file in _FILES]
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted), folder)

    try:
        folder = downloaded(inside)
        if any((folder / file).is_file() for file in FORMATS):
            return folder
        files = map(PurePosixPath, list_repo_files(repository, revision=revision))
        below = [str(file.relative_to(inside)) for file in files if file.is_relative_to(inside)]
        return downloaded(inside / _folder_among(below, site, name))
    except CircuitError:
        raise
    except Exception as error:
        fact = shorten(str(error).strip().partition("\n")[0], 200).rstrip(".:")
        raise CircuitError(
            f"{name}: it is no folder, and could not be fetched from the Hub ({fact}). Check the"
            " spelling and the network; a gated repository needs HF_TOKEN."
        ) from error


def _folder_among(files: Iterable[str], site: Site | None, name: str) -> PurePosixPath:
    """The one that has an SAE: the top one, the only one, or the only one for that site."""
    paths = map(PurePosixPath, files)
    folders = sorted({path.parent for path in paths if path.name in FORMATS})
    if not folders:
        raise CircuitError(
            f"{name}: it has none of {', '.join(FORMATS)}. Pass a folder that SAELens or sparsify"
            " wrote, or one of Gemma Scope 2's."
        )
    if len(folders) == 1 or folders[0] == PurePosixPath():
        return folders[0]
    for_site = [folder for folder in folders if site and site_named(folder.name) == site]
    if len(for_site) != 1:
        some = ", ".join(map(str, (for_site or folders)[:3]))
        raise CircuitError(
            f"{name}: it has {len(folders)} SAEs, such as {some}. Add one of those to its path."
        )
    return for_site[0]
