"""Uploads files to a model repository on the Hugging Face Hub, in one commit."""

import logging
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import validate_repo_id

from bertjax.errors import UserError

log = logging.getLogger(__name__)


def check_upload(repo: str) -> None:
    """What can be refused without asking the Hub."""
    try:
        validate_repo_id(repo)
    except ValueError:
        raise UserError(f"--push {repo!r} is not a repository. Give it as OWNER/NAME.") from None
    if not huggingface_hub.get_token():
        raise UserError("--push needs a Hugging Face token. Run `hf auth login`, or set HF_TOKEN.")


def upload(paths: list[Path], repo: str, public: bool) -> str:
    """Returns the repository's address."""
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


def _upload(paths: list[Path], repo: str, public: bool) -> str:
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
    additions = [huggingface_hub.CommitOperationAdd(path.name, path) for path in paths]
    api.create_commit(url.repo_id, additions, commit_message="Upload a bertjax export")
    return str(url)
