"""Lists and fetches a Hub data set's Parquet files. None of the data set's code is ever run."""

import contextlib
import dataclasses
import functools
import logging
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from bertjax.errors import UserError, first_line, some_of, suggestion
from bertjax.io import files
from bertjax.io.catalogues import Address, DataFile, Listing

log = logging.getLogger(__name__)

CONVERTED = "refs/convert/parquet"
KIND = "hub-listing"
_REMEDY = "Check the name and the network, and for a private or gated data set run hf auth login."

Splits = dict[str, list[str]]
Files = Callable[[str], Iterable[str]]
"""A function that returns the sorted paths under a folder."""

_PUSHED = re.compile(r"data/(?P<split>[\w.]+)-\d{5}-of-\d{5}[^/]*\.parquet")
# A split of over 10,000 files is in parts.
_CONVERTED = re.compile(r"(?P<config>[^/]+)/(?P<split>[^/]+?)(-part\d+)?/\d+\.parquet")
_NOT_DATA = re.compile(r"(.*/)?(\..*|README\.md|dataset_infos?\.json|dataset_dict\.json)")


def list_splits(address: Address) -> Listing:
    """Returns a data set's files by split, or the cached listing if the Hub does not answer."""
    from huggingface_hub import constants

    key = files.digest([address.name, address.config, address.version])
    kept = Path(constants.HF_ASSETS_CACHE, "bertjax", f"{key[:32]}.json")
    try:
        listing = _ask(address)
    except UserError:
        raise
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        if not files.is_record(kept, KIND):
            raise UserError(
                f"The Hugging Face Hub did not give {address}. {_REMEDY} ({first_line(error)})"
            ) from None
        log.info("The Hub did not give %s, so it is read as it was last listed.", address)
        record = files.read_record(kept, KIND, 1)
        splits = {
            name: [DataFile(**s) for s in data_files]
            for name, data_files in record["splits"].items()
        }
        return Listing(splits, record["class_names"])
    with contextlib.suppress(OSError):  # A cache may be read-only, or shared by many workers.
        kept.parent.mkdir(parents=True, exist_ok=True)
        files.write_record(kept, KIND, 1, dataclasses.asdict(listing))
    return listing


def fetch(file: DataFile) -> Path:
    """Downloads a file to the Hub's cache, and returns its path. A cached file needs no network."""
    import huggingface_hub

    name, _, commit = file.home.partition("@")
    try:
        return Path(
            huggingface_hub.hf_hub_download(name, file.file, repo_type="dataset", revision=commit)
        )
    except Exception as error:
        raise UserError(f"Cannot fetch {file.name}. {_REMEDY} ({first_line(error)})") from None


def _ask(address: Address) -> Listing:
    from huggingface_hub import HfApi, RepoFile, errors

    api, seen = HfApi(), {}

    def info_of(revision: str | None) -> Any:
        return api.dataset_info(
            address.name, revision=revision, timeout=30, expand=["sha", "cardData"]
        )

    @functools.cache
    def under(commit: str, folder: str) -> list[str]:
        tree = api.list_repo_tree(
            address.name, folder or None, recursive=True, revision=commit, repo_type="dataset"
        )
        try:
            found = {entry.path: entry for entry in tree if isinstance(entry, RepoFile)}
        except errors.EntryNotFoundError:
            return []
        for path, entry in found.items():
            stamp = entry.lfs.sha256 if entry.lfs else entry.blob_id
            seen[commit, path] = DataFile("hf", f"{address.name}@{commit}", path, entry.size, stamp)
        return sorted(found)

    info = info_of(address.version)
    commit, card = info.sha, info.card_data.to_dict() if info.card_data else {}
    config, splits = own_splits(address, card, functools.partial(under, commit))
    if not splits:
        # The Hub converts only the main branch, so its files cannot stand for another revision.
        if address.version in (None, "main"):
            with contextlib.suppress(errors.RevisionNotFoundError):
                commit = info_of(CONVERTED).sha
        config, splits = converted_splits(address, config, functools.partial(under, commit))
    if not splits:
        raise UserError(
            f"{address} has no Parquet files that its card names, and the Hub has made none for "
            f"this revision. Fetch its files with hf download {address.name} --repo-type dataset "
            "--local-dir FOLDER, and give those."
        )
    data_files = {split: [seen[commit, path] for path in paths] for split, paths in splits.items()}
    return Listing(data_files, class_names(card, config))


def own_splits(address: Address, card: Mapping[str, Any], under: Files) -> tuple[str, Splits]:
    """Returns the config's name and its splits, or no splits unless they are all Parquet."""
    configs = {str(each["config_name"]): each for each in _as_list(card.get("configs"))}
    if not configs:
        splits = _grouped(map(_PUSHED.fullmatch, under("data")))
        return (_choose_config(address, ["default"]), splits) if splits else ("", {})
    marked = next((name for name, each in configs.items() if each.get("default")), None)
    name = _choose_config(address, list(configs), marked)
    folder, splits = configs[name].get("data_dir") or "", {}
    for entry in _as_list(configs[name].get("data_files")):
        entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
        paths = splits.setdefault(str(entry["split"]), [])
        for pattern in _as_list(entry["path"]):
            paths += _matches(posixpath.normpath(posixpath.join(folder, pattern)), under)
    if all(paths and all(p.endswith(".parquet") for p in paths) for paths in splits.values()):
        return name, {split: list(dict.fromkeys(paths)) for split, paths in splits.items()}
    return name, {}


def converted_splits(address: Address, config: str, under: Files) -> tuple[str, Splits]:
    """Returns the config's name and its splits, among the files that the Hub has converted.

    `config` is empty if the data set's card has not settled it.
    """
    matches = [match for path in under(config) if (match := _CONVERTED.fullmatch(path))]
    if not matches:
        return config, {}
    name = config or _choose_config(address, list(dict.fromkeys(m["config"] for m in matches)))
    return name, _grouped(match for match in matches if match["config"] == name)


def class_names(card: Mapping[str, Any], config: str) -> dict[str, list[str]]:
    found = {}
    for info in _as_list(card.get("dataset_info")):
        if str(info.get("config_name", "default")) == config:
            for feature in _as_list(info.get("features")):
                kind = feature.get("dtype") or feature.get("sequence") or feature.get("list")
                if isinstance(kind, dict) and (names := kind.get("class_label", {}).get("names")):
                    numbered = names.items() if isinstance(names, dict) else enumerate(names)
                    ordered = sorted((int(number), str(name)) for number, name in numbered)
                    found[feature["name"]] = [name for _, name in ordered]
    return found


def _choose_config(address: Address, names: list[str], marked: str | None = None) -> str:
    name = address.config or marked or (names[0] if len(names) == 1 else "default")
    if name in names:
        return name
    if address.config is None:
        raise UserError(
            f"Name a config, as in hf:{address.name}/{names[0]}. There are: {some_of(names)}."
        )
    raise UserError(f"hf:{address.name} has no config {name}. {suggestion(name, names)}")


def _matches(pattern: str, under: Files) -> list[str]:
    from fsspec.utils import glob_translate

    # Only the folder that the pattern names is listed, since a repository may be huge.
    paths = under(posixpath.dirname(re.split(r"[*?\[]", pattern)[0]))
    fits = re.compile(glob_translate(pattern)).match
    return [path for path in paths if fits(path) and not _NOT_DATA.fullmatch(path)]


def _grouped(matches: Iterable[re.Match[str] | None]) -> Splits:
    splits: Splits = {}
    for match in filter(None, matches):
        splits.setdefault(match["split"], []).append(match.string)
    return splits


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value] if value else []
