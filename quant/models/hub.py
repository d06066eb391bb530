"""Gets a model's files from the Hub. What may pass is tried again, and what does not keeps its cause.

The library's own calls fall back on the cache in silence, so they are only ever asked for a file of a known commit.
"""

import contextlib
import errno
import functools
import json
import re
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import TypeVar

from quant.config import disk
from quant.config.hardware import cache_dir
from quant.config.trial import digest
from quant.errors import InputError
from quant.models.files import ADAPTER_CONFIG, CONFIG, has_all_weights, is_side_file, shards, weights_entry

_WAITS_S = (1.0, 2.0, 4.0)
_PATIENCE_S = 20.0  # a call that has failed for longer was retried by the library already
_LONGEST_WAIT_S = 60.0
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)
Result = TypeVar("Result")


class UnknownModelError(InputError):
    """The Hub has no such repository, or does not admit to it."""


class _MissingFileError(InputError):
    """The repository lacks a file."""


class _UnavailableError(InputError):
    """The Hub neither served a request nor refused it."""


def hub_cache() -> Path:
    """Returns the folder that this node downloads models into."""
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE).expanduser()


def is_offline() -> bool:
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def snapshot_folder(repo: str, commit: str) -> Path:
    return _repository_folder(repo) / "snapshots" / commit


def _repository_folder(repo: str) -> Path:
    return hub_cache() / f"models--{repo.replace('/', '--')}"


def fetch_snapshot(repo: str, revision: str | None, weights: bool = False) -> Path:
    """The cache folder of a commit, which is named after it, with its side files and perhaps its weights."""
    revision = revision or "main"
    if re.fullmatch("[0-9a-f]{40}", revision):
        return _fetch(repo, revision, weights)
    ref = _repository_folder(repo) / "refs" / revision
    seen = ref.read_text().strip() if ref.is_file() else None
    if is_offline():
        if seen is None:
            raise InputError(f"{repo} is not in the local cache at {revision}, and HF_HUB_OFFLINE is set")
        return _fetch(repo, seen, weights)
    try:
        commit = _latest_commit(repo, revision)
    except _UnavailableError as error:
        if seen is None:
            raise
        folder = _fetch(repo, seen, weights)
        _warn(f"{error}. Its cached commit {seen[:12]} is used, which may no longer be that of {revision}")
        return folder
    folder = _fetch(repo, commit, weights)
    with contextlib.suppress(OSError):  # the cache may be read-only
        if commit != seen:
            ref.parent.mkdir(parents=True, exist_ok=True)
            ref.write_text(commit)
    return folder


def _latest_commit(repo: str, revision: str) -> str:
    """Asks for a file, since the Hub describes a gated repository even to those whom it refuses."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    def commit_of(name: str) -> str:
        if commit := get_hf_file_metadata(hf_hub_url(repo, name, revision=revision)).commit_hash:
            return commit
        raise ConnectionError("the answer names no commit, so it is not the Hub's")

    for name in (CONFIG, ADAPTER_CONFIG):
        with contextlib.suppress(_MissingFileError):
            return _patiently(repo, partial(commit_of, name))
    raise InputError(f"the Hub has no transformers model {repo!r}: its config.json is missing")


def _fetch(repo: str, commit: str, weights: bool) -> Path:
    folder = snapshot_folder(repo, commit)
    if (names := None if is_offline() else _listing(repo, commit, folder)) is None:
        if not folder.is_dir():
            raise InputError(f"{repo} is not in the local cache at {commit}, and HF_HUB_OFFLINE is set")
        return folder
    _download(repo, folder, filter(is_side_file, names))
    if weights and (entry := weights_entry(folder, names)):
        with disk.locked(cache_dir() / "locks" / digest([repo, commit])):
            _download(repo, folder, [entry])
            _download(repo, folder, (path.relative_to(folder).as_posix() for path in shards(folder / entry)))
    return folder


@functools.cache
def _listing(repo: str, commit: str, folder: Path) -> list[str] | None:
    """A commit's files, which never change. None if the Hub is unavailable and the cached model has to do."""
    from huggingface_hub import list_repo_files

    kept = cache_dir() / "listings" / f"{digest([repo, commit])}.json"
    if known := disk.recall(kept):
        return json.loads(known)
    try:
        names = _patiently(repo, lambda: list_repo_files(repo, revision=commit))
    except _UnavailableError as error:
        if not has_all_weights(folder):
            raise
        _warn(f"{error}. Its cached files are used, which may not be all that it has")
        return None
    disk.keep(kept, json.dumps(names).encode())
    return names


def _download(repo: str, folder: Path, names: Iterable[str]) -> None:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.utils import disable_progress_bars

    def fetch(name: str) -> None:
        _patiently(f"{name} of {repo}", lambda: hf_hub_download(repo, name, revision=folder.name), repo)

    disable_progress_bars()
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(fetch, [name for name in names if not (folder / name).exists()]))


def _patiently(what: str, call: Callable[[], Result], repo: str | None = None) -> Result:
    started, waits = time.monotonic(), iter(_WAITS_S)
    while True:
        try:
            return call()
        except Exception as error:  # the library's errors and its transports' have no common base class
            cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
            explained, wait = _explained(what, repo or what, cause), next(waits, None)
            late = time.monotonic() - started > _PATIENCE_S
            if wait is None or late or not isinstance(explained, _UnavailableError):
                raise explained from error
            asked = getattr(getattr(cause, "response", None), "headers", {}).get("Retry-After", "")
            time.sleep(min(float(asked), _LONGEST_WAIT_S) if asked.isdecimal() else wait)


def _explained(what: str, repo: str, error: BaseException) -> InputError:
    from huggingface_hub import errors

    if isinstance(error, errors.GatedRepoError):
        return InputError(
            f"{repo} is gated: accept its terms at https://huggingface.co/{repo}, then set HF_TOKEN"
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return UnknownModelError(
            f"the Hub has no model {repo!r}, or it is private and HF_TOKEN gives no access to it."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{repo} has no such revision")
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        return InputError(f"cannot write {what} into {hub_cache()}: {error.strerror}")
    if (response := getattr(error, "response", None)) is None:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        return _UnavailableError(f"the Hub did not serve {what}: {cause}")
    status = f"{response.status_code} {response.reason_phrase}"
    if response.status_code in (408, 429) or response.status_code >= 500:
        return _UnavailableError(f"the Hub did not serve {what}: {status}")
    if response.status_code == 404:
        return _MissingFileError(f"the Hub does not have {what}: {status}")
    return InputError(f"the Hub refused {what}: {status}. Check HF_TOKEN")


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
