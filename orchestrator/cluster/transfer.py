"""Copies files from one node's cache to another's through Ray, so that nodes need no shared folder."""

import contextlib
import functools
import os
from collections.abc import Iterator
from itertools import count
from pathlib import Path

from orchestrator.cluster.joined import alive_nodes, ask_each, joined_address, joined_ray
from quant.config import disk
from quant.config.hardware import cache_dir
from quant.crew import fetching_by

_CHUNK_BYTES = 1 << 28


@contextlib.contextmanager
def with_caches_of(address: str | None) -> Iterator[None]:
    """Within this, the driver fetches the weights that it lacks from the cluster at this address or at RAY_ADDRESS.

    It joins that cluster only when some are missing.
    """
    address = joined_address(address)
    with contextlib.ExitStack() as stack:
        join = functools.cache(
            lambda: stack.enter_context(joined_ray(address or "", ["quant", "orchestrator"]))
        )

        def fetch(path: Path) -> bool:
            join()
            return fetch_cached(path)

        with fetching_by(fetch if address else None):
            yield


def fetch_cached(path: Path) -> bool:
    """Copies a file of this node's cache from any node that has it. Its reader checks it, as it does any other."""
    name = os.fspath(path.relative_to(cache_dir()))
    for node in [node for node, has in ask_each(alive_nodes(), _has, name) if has is True]:
        try:
            with disk.drafted(path) as draft, draft.open("wb") as file:
                for start in count(0, _CHUNK_BYTES):
                    ((_, chunk),) = ask_each([node], _chunk, name, start)
                    if not isinstance(chunk, bytes):
                        raise OSError(chunk)
                    if file.write(chunk) < _CHUNK_BYTES:
                        break
        except OSError:  # that node or its file has gone, or this disk is full
            continue
        return True
    return False


def _has(name: str) -> bool:
    return (cache_dir() / name).is_file()


def _chunk(name: str, start: int) -> bytes:
    with (cache_dir() / name).open("rb") as file:
        file.seek(start)
        return file.read(_CHUNK_BYTES)
