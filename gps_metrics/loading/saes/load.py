"""From a folder, a Hub id or an object to an SAE."""

import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from textwrap import shorten
from typing import Any

import torch
from huggingface_hub import get_cached_repo_tree, snapshot_download
from huggingface_hub.errors import LocalEntryNotFoundError

from gps_metrics.data.errors import CircuitError, CircuitWarning
from gps_metrics.data.model_names import is_path, split_revision
from gps_metrics.data.sites import Head, InHead, InSite, MlpHidden, MlpIn, Site, as_sites
from gps_metrics.engine.request import Whole
from gps_metrics.engine.saes.autoencoders import Inputs, Sae, StoredSae
from gps_metrics.engine.saes.wrapped import WrappedSae
from gps_metrics.loading.saes.configs import Training, training_of
from gps_metrics.loading.saes.formats import FORMATS, RUN_CONFIG
from gps_metrics.loading.saes.hook_names import before_norm, names_a_layer, site_named

_FILES = {name for weights, (config, _) in FORMATS.items() for name in (weights, config)}


@torch.inference_mode(False)  # so that gradients can pass through its weights
def load_sae(
    source: str | Path | Any, site: Site | str | None = None, *, centred: bool | None = None
) -> Sae:
    """A sparse autoencoder, whose features are sites: `Feature(sae, 161)`, or `sae.features`.

    Its first experiment on a model warns if it reconstructs its site badly there. It is refused
    there if it was trained with a BOS and the model adds none, or the reverse, unless the model
    was loaded with `bos=`.

    Args:
        source: a folder that SAELens or sparsify wrote, or one of Gemma Scope 2's. On the Hub that
            is `owner/repository/folder`, with any `@revision`. Or one of those libraries' objects,
            or any other whose `encode` and `decode` take and give a row for each token.
        site: what it encodes; by default, what its config says. Those libraries' names serve too,
            such as "blocks.5.attn.hook_z" or "layers.5.mlp". Of several folders that are named for
            their layers, it chooses one.
        centred: whether it was trained on activations less each token's own mean, as
            TransformerLens gives GPT-2's. By default, what its config says.
    """
    asked = None if site is None else _as_host(site)
    if not isinstance(source, str | Path):
        name = type(source).__name__
        if not all(callable(getattr(source, each, None)) for each in ("encode", "decode")):
            raise CircuitError(
                f"load_sae() got a {name}. Pass a folder, a Hub id or an object with encode and"
                " decode."
            )
        return WrappedSae(source, *_site_and_inputs(name, training_of(source), site, centred))

    name = str(source)
    is_local = isinstance(source, Path) or is_path(name)
    folder = _on_disk(name, asked) if is_local else _from_the_hub(name, asked)
    weights_file = next(name for name in FORMATS if (folder / name).is_file())
    config_file, read = FORMATS[weights_file]
    weights, encoding, training = read(folder / config_file, folder / weights_file)
    host, inputs = _site_and_inputs(name, training, site, centred)
    return StoredSae(name, host, weights, encoding, inputs)


def _as_host(site: Site | str) -> Site:
    if isinstance(site, str) and (named := site_named(site)):
        return named
    host, *others = as_sites(site)
    if others or isinstance(host, InSite | InHead) or host.position is not None:
        raise CircuitError(
            f"site={site} is not what an SAE encodes. Give one plain site without a position, such"
            ' as ResidPost(8), or "blocks.8.attn.hook_z" for all of a layer\'s heads.'
        )
    return host


def _site_and_inputs(
    name: str, training: Training, site: Site | str | None, centred: bool | None
) -> tuple[Site, Inputs]:
    """From what its config says, and from the arguments of `load_sae`, which come first."""
    asked = None if site is None else _as_host(site)
    named = site_named(training.hook, training.head)
    host = named if asked is None or _stands_for(asked, named) else asked
    if host is None:
        fact = (
            f'"{training.hook}" is no site that is known here'
            if training.hook
            else "it names no site"
        )
        raise CircuitError(
            f"{name}: {fact}. Pass site= with the one that it was trained on, such as ResidPost(8)."
        )
    if named and host != named:
        message = (
            f'{name}: it was trained on "{training.hook}", which is {named} here, and is used on'
            f" {host}. Give it its own site, unless that is meant."
        )
        warnings.warn(message, CircuitWarning, stacklevel=2)

    if centred is None:
        is_in_stream = not isinstance(host, Head | Whole | MlpIn | MlpHidden)
        centred = training.centres_stream and is_in_stream
    names_its_module = names_a_layer(training.hook) or names_a_layer(str(site))
    may_be_raw = training.reads_modules and not names_its_module
    return host, Inputs(centred, training.bos, before_norm(host) if may_be_raw else None)


def _stands_for(asked: Site, named: Site | None) -> bool:
    """`MlpOut(3)` is also how one asks for the SAE of `layers.3.mlp`."""
    return named is not None and named in (asked, before_norm(asked))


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

    def downloaded(folder: PurePosixPath, files: Iterable[str] = _FILES) -> Path:
        wanted = [str(folder / file) for file in files]
        return Path(snapshot_download(repository, revision=revision, allow_patterns=wanted), folder)

    try:
        folder = downloaded(inside)
        if not any((folder / file).is_file() for file in FORMATS):
            # That download has cached the list of files, which so serves offline too.
            listed = get_cached_repo_tree(repository, revision=revision)
            files = (PurePosixPath(each.path) for each in listed)
            below = [str(file.relative_to(inside)) for file in files if file.is_relative_to(inside)]
            inside /= _folder_among(below, site, name)
            folder = downloaded(inside)
        with suppress(LocalEntryNotFoundError):  # offline, another library may have left it out
            downloaded(inside.parent, [RUN_CONFIG])
        return folder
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
    first = folders[0]
    # Among folders that are named for their sites, `site` chooses, even if there is only one.
    chooses = site is not None and site_named(first.name) is not None
    if first == PurePosixPath() or (len(folders) == 1 and not chooses):
        return first
    for_site = [each for each in folders if site and _stands_for(site, site_named(each.name))]
    if len(for_site) != 1:
        some = ", ".join(map(str, (for_site or folders)[:3]))
        fact = (
            f"no SAE of {site}, but others" if chooses and not for_site else f"{len(folders)} SAEs"
        )
        raise CircuitError(f"{name}: it has {fact}, such as {some}. Add one of those to its path.")
    return for_site[0]
