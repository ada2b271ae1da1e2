"""An export's folder: written whole or not at all, never over a user's edits, and uploaded."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import validate_repo_id

from bertjax.errors import UserError
from bertjax.io import files

log = logging.getLogger(__name__)

KIND = "export"
VERSION = 1
# The file that claims the folder is also the record, so that the Hub is sent neither.
RECORD = f".bertjax-{KIND}"
CARD = "README.md"


@contextlib.contextmanager
def export_folder(folder: Path, overwrite: bool) -> Iterator[Path]:
    """Yields a draft. Without `overwrite`, only an export of the same model is replaced."""
    folder = files.absolute(folder)
    files.check_replaceable(folder)
    with files.claim_folder(folder, KIND, RECORD):
        _unedited_hashes(folder)
        with files.atomic_folder(folder) as draft:
            yield draft
            hashes = {name: files.file_hash(path) for name, path in exported_files(draft).items()}
            earlier = _unedited_hashes(folder)  # A file may have been added meanwhile.
            # The card differs for the same model, as when it names the repository of --push.
            if not overwrite and any(hashes.get(n) != earlier[n] for n in earlier.keys() - {CARD}):
                raise UserError(
                    f"{folder} holds an export of another model, or of another step or format, "
                    "or with another threshold or calibration. Give another --out, or --overwrite."
                )
            files.write_record(draft / RECORD, KIND, VERSION, {"files": hashes})


def exported_files(folder: Path) -> dict[str, Path]:
    """Each file by its path within the folder. An embedder's modules lie in subfolders."""
    found = (path for path in sorted(folder.rglob("*")) if path.is_symlink() or not path.is_dir())
    named = {path.relative_to(folder).as_posix(): path for path in found}
    return {name: path for name, path in named.items() if not name.startswith(RECORD)}


def _unedited_hashes(folder: Path) -> dict[str, str]:
    """The hash of each file of an earlier export. Raises if the user has added or edited one."""
    record = folder / RECORD
    written = files.read_record(record, KIND, VERSION)["files"] if record.stat().st_size else {}
    ours = {name.partition("/")[0] for name in written}
    added = [path.name for path in folder.iterdir() if path.name not in ours]
    # A folder of the user's, such as .git, is named once, even if it is empty.
    foreign = sorted(name for name in added if not name.startswith(RECORD)) + [
        name
        for name, path in exported_files(folder).items()
        if name.partition("/")[0] in ours
        and not (path.is_file() and files.file_hash(path) == written.get(name))
    ]
    if foreign:
        raise UserError(
            f"{folder} holds files that were added or edited since the last export: "
            f"{', '.join(foreign)}. Move them away, or give another --out."
        )
    return {name: written[name] for name in exported_files(folder)}


def check_upload(repo: str) -> None:
    """Refuses a malformed name or a missing token, before any work is done."""
    try:
        validate_repo_id(repo)
    except ValueError:
        raise UserError(f"--push {repo!r} is not a repository. Give it as OWNER/NAME.") from None
    if not huggingface_hub.get_token():
        raise UserError("--push needs a Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")


def upload(paths: dict[str, Path], repo: str, public: bool) -> str:
    """Uploads the files in one commit, and returns the repository's address."""
    try:
        return _upload(paths, repo, public)
    except UserError:
        raise
    except Exception as error:  # The Hub's client raises those of its HTTP library too.
        cause = " ".join(str(error).split())
        if token := huggingface_hub.get_token():
            cause = cause.replace(token, "<token>")
        raise UserError(
            f"The folder is written, but the upload to {repo} failed: {cause[:500]}\nCheck the "
            "connection and that your token may write there, and run the command again."
        ) from None


def _upload(paths: dict[str, Path], repo: str, public: bool) -> str:
    api = huggingface_hub.HfApi()
    url = api.create_repo(repo, private=not public, exist_ok=True)
    # A repository that was there already keeps its own visibility.
    private = api.model_info(url.repo_id).private
    if not private and not public:
        raise UserError(
            f"{url.repo_id} exists and is public, so nothing was uploaded. Give --public to "
            "publish the model there, or --push another name."
        )
    if private and public:
        log.warning(f"{url.repo_id} exists and stays private. Its settings page can publish it.")
    additions = [huggingface_hub.CommitOperationAdd(name, path) for name, path in paths.items()]
    api.create_commit(url.repo_id, additions, commit_message="Upload a bertjax export")
    return str(url)
