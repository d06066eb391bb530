"""Uploads an export or a family to a repository on the Hub, in one commit."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, errors, get_token
from huggingface_hub.utils import validate_repo_id

from quant.errors import InputError
from quant.export.readback import is_read_by_transformers
from quant.export.receipt import Receipt, holds_weights
from quant.models.files import RECEIPT

_MOST_NAMED = 3


class Upload(NamedTuple):
    url: str
    private: bool
    removed: list[str]


def check_repository(name: str) -> None:
    try:
        validate_repo_id(name)
    except errors.HFValidationError as error:
        raise InputError(f"{name!r} is not a repository's name. {error}") from None
    if "/" not in name:
        raise InputError(f"{name!r} has no owner; write it as OWNER/{name}")


def own_files(folder: Path, receipt: Receipt) -> list[str]:
    """Whatever else a user keeps in the folder is not uploaded."""
    return sorted(name for name in (*receipt.files, RECEIPT) if (folder / name).is_file())


def sign_in() -> HfApi:
    """It asks the Hub nothing yet."""
    if not (token := get_token()):
        raise InputError("publishing needs a token that may write: set HF_TOKEN, or run `hf auth login`")
    return HfApi(token=token)


def upload(
    hub: HfApi, folder: Path, names: Sequence[str], repository: str, public: bool, replace: bool
) -> Upload:
    """Makes the repository if it is new. One that exists keeps its visibility, and is refused before any change."""
    with _explained(repository):
        url = hub.create_repo(repository, private=not public, exist_ok=True)
        found = hub.model_info(repository)
    if not found.private and not public:
        raise InputError(f"{repository} is public, so nothing was uploaded; give --public to publish there")
    held = [each.rfilename for each in found.siblings or []]
    stale = sorted(name for name in held if name not in names and _is_loaded(name))
    # Weights of the same name are an earlier upload's only if its receipt is there.
    others = stale or [name for name in held if holds_weights(name) and RECEIPT not in held]
    if others and not replace:
        listed = ", ".join(others[:_MOST_NAMED]) + " and more" * (len(others) > _MOST_NAMED)
        raise InputError(
            f"{repository} holds another model's files, so nothing was uploaded: {listed}. "
            "Name a new repository, or give --replace to remove them"
        )
    with _explained(repository):
        added = [CommitOperationAdd(name, folder / name) for name in names]
        hub.create_commit(
            repository,
            [*added, *map(CommitOperationDelete, stale)],
            commit_message="Upload with quantsweep",
            parent_commit=found.sha,
        )
    return Upload(str(url), bool(found.private), stale)


def _is_loaded(name: str) -> bool:
    """Whether a runtime might take it in place of one of the export's files. A projector for images is an addition."""
    name = name.rpartition("/")[2]
    return (holds_weights(name) and "mmproj" not in name) or is_read_by_transformers(name)


@contextlib.contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the library's errors and its transports' have no common base class
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        if (response := getattr(cause, "response", None)) is None:
            words = " ".join(str(cause).split())[:300] or type(cause).__name__
        else:
            said = getattr(cause, "server_message", None)
            words = f"{response.status_code} {response.reason_phrase}{f' ({said})' if said else ''}"
            words += ". Check that the token may write there" * (response.status_code in (401, 403, 404))
        raise InputError(f"the upload to {repository} failed: {words}") from error
