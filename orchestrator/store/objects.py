"""The requests that quantsweep makes of S3 and Google Cloud Storage, through fsspec."""

import asyncio
import mimetypes
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple

import fsspec

from orchestrator.redact import redact
from orchestrator.store.files import StoreError
from orchestrator.store.patience import Patience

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
_PATIENCE = {scheme: Patience() for scheme in SERVICES}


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
        """The objects at any depth in a folder, by their paths from there, which must have this start."""
        found = {}
        with suppress(FileNotFoundError):
            found = self._request("list", folder, "_find", prefix=start, detail=True)
        return self._objects(folder, found)

    def list_top(self, folder: str) -> tuple[dict[str, Listed], set[str]]:
        """The objects and the folders directly in a folder. What those folders hold costs no time."""
        found = {}
        with suppress(FileNotFoundError):
            found = {facts["name"]: facts for facts in self._request("list", folder, "_ls", detail=True)}
        folders = {key for key, facts in found.items() if facts["type"] == "directory"}
        objects = self._objects(folder, {key: found[key] for key in found.keys() - folders})
        return objects, {key.rstrip("/").rpartition("/")[2] for key in folders}

    def get(self, key: str, start: int | None = None, end: int | None = None) -> bytes:
        """An object, or a range of its bytes."""
        # With one request, an object that is being replaced cannot arrive as a mix of both versions.
        return self._request("read", key, "_cat_file", start=start, end=end, **{self._service.concurrency: 1})

    def put(self, key: str, content: bytes) -> None:
        """Stores an object whole, or not at all. Its type lets a browser show a report."""
        kind = mimetypes.guess_type(key)[0] or "application/octet-stream"
        self._request("write", key, "_pipe_file", content, **{self._service.content_type: kind})

    def put_if_absent(self, key: str, content: bytes) -> bool:
        """Returns whether the object holds this content, which must be unlike any other process's."""
        for _ in range(_CONDITIONAL_TRIES):
            try:
                self._request("write", key, "_pipe_file", content, mode="create")
                return True
            except StoreError as error:
                refusal = error
            # Servers word a lost race differently, and a client that retries may lose it to its own first try.
            with suppress(FileNotFoundError):
                return self.get(key) == content
        raise refusal

    def delete(self, key: str) -> None:
        """Removes an object, if it is there."""
        with suppress(FileNotFoundError):
            self._request("delete", key, "_rm_file")

    def _objects(self, folder: str, found: dict[str, Any]) -> dict[str, Listed]:
        return {
            key.removeprefix(f"{folder}/"): Listed(facts["size"], facts[self._service.modified])
            for key, facts in found.items()
            if key.startswith(f"{folder}/") and not key.endswith("/")
        }

    def _request(self, verb: str, key: str, method: str, *arguments: Any, **options: Any) -> Any:
        """Runs one of the client's coroutines, which unlike its plain methods can be cancelled."""
        what = f"{verb} {self.scheme}://{key}"

        def start(coroutine: Coroutine[Any, Any, Any]) -> Future[Any]:
            return asyncio.run_coroutine_threadsafe(coroutine, self._files.loop)

        def probe() -> Future[bytes]:
            return start(self._files._cat_file(f"{key}.probe"))  # that there is none is an answer too

        try:
            request = start(getattr(self._files, method)(key, *arguments, **options))
            return _PATIENCE[self.scheme].result(request, probe, what)
        except Exception as error:  # the clients' errors have no other base in common
            if isinstance(error, FileNotFoundError) and verb != "write":
                raise
            cause = redact(str(error)).strip().partition("\n")[0][:300].rstrip(".") or type(error).__name__
            raise StoreError(f"cannot {what}: {cause}. Rows already stored are untouched.") from error
