"""The requests that quantsweep makes of S3 and Google Cloud Storage, through fsspec."""

import mimetypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import cached_property
from typing import NamedTuple

import fsspec

from orchestrator.redact import redact
from orchestrator.store.files import StoreError

_CONDITIONAL_TRIES = 3  # the winner of a race may be still on its way, or deleted already


class _Service(NamedTuple):
    extra: str
    content_type: str
    """The name of the argument that sets an object's type."""
    concurrency: str
    """The name of the argument that splits a download among requests."""
    modified: str
    """The name of the time in a listing."""


SERVICES = {
    "s3": _Service("s3", "ContentType", "max_concurrency", "LastModified"),
    "gs": _Service("gcs", "content_type", "concurrency", "mtime"),
}


class Listed(NamedTuple):
    """What a listing says of one object."""

    size: int
    modified: datetime


class ObjectStore:
    """A key is `bucket/path`. Reading a missing one raises `FileNotFoundError`, and other faults `StoreError`."""

    def __init__(self, scheme: str) -> None:
        self.scheme, self._service = scheme, SERVICES[scheme]

    @cached_property
    def _files(self) -> fsspec.AbstractFileSystem:
        return fsspec.filesystem(self.scheme, use_listings_cache=False)  # other drivers write too

    def list(self, folder: str, start: str = "") -> dict[str, Listed]:
        """The objects directly in a folder whose names have this start."""
        found = {}
        with suppress(FileNotFoundError), self._request("list", folder, FileNotFoundError):
            found = self._files.find(folder, prefix=start, detail=True)
        return {
            key.rpartition("/")[2]: Listed(facts["size"], facts[self._service.modified])
            for key, facts in found.items()
            if key.rpartition("/")[0] == folder and not key.endswith("/")
        }

    def get(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        """An object, or a range of its bytes."""
        with self._request("read", key, FileNotFoundError):
            # With one request, an object that is being replaced cannot arrive as a mix of both versions.
            return self._files.cat_file(key, start=start, end=end, **{self._service.concurrency: 1})

    def put(self, key: str, content: bytes) -> None:
        """Stores an object whole, or not at all. Its type lets a browser show a report."""
        kind = mimetypes.guess_type(key)[0] or "application/octet-stream"
        with self._request("write", key):
            self._files.pipe_file(key, content, **{self._service.content_type: kind})

    def put_if_absent(self, key: str, content: bytes) -> bool:
        """Returns whether the object holds this content, which must be unlike any other process's."""
        for _ in range(_CONDITIONAL_TRIES):
            try:
                with self._request("write", key):
                    self._files.pipe_file(key, content, mode="create")
                return True
            except StoreError as error:
                refusal = error
            # Servers word a lost race differently, and a client that retries may lose it to its own first try.
            with suppress(FileNotFoundError):
                return self.get(key) == content
        raise refusal

    def delete(self, key: str) -> None:
        """Removes an object, if it is there."""
        with suppress(FileNotFoundError), self._request("delete", key, FileNotFoundError):
            self._files.rm_file(key)

    @contextmanager
    def _request(self, verb: str, key: str, *expected: type[Exception]) -> Iterator[None]:
        try:
            yield
        except expected:
            raise
        except Exception as error:  # the clients' errors have no other base in common
            cause = redact(str(error)).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
            raise StoreError(
                f"cannot {verb} {self.scheme}://{key}: {cause}. Rows already stored are untouched."
            ) from error
