"""A lock in a bucket: a lease that its holder renews, and that another process takes once it has expired.

Each holder has an object of its own, numbered one above its predecessor's and made by a conditional put, so of two
processes that want the same number only one gets it. The highest number is the lease. It has expired when it has
not changed for as long as it says, which a contender times by watching it, so no clocks need to agree.
"""

import random
import secrets
import threading
import time
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from orchestrator.store.files import StoreError
from orchestrator.store.objects import ObjectStore
from orchestrator.store.place import Lock

LEASE_SECONDS = 30.0
_RENEWALS = 10  # in that time
_POLL_SECONDS = 0.25


class _Record(BaseModel):
    holder: str
    seconds: float
    """It is 0 once the lease has been given back."""
    renewals: int = 0

    def encoded(self) -> bytes:
        return self.model_dump_json().encode()


class Lease(Lock):
    """The lease whose objects are in the folder `key`."""

    def __init__(self, store: ObjectStore, key: str) -> None:
        self._store, self._key = store, key
        self._number = 0
        self._released = threading.Event()
        self._renewer: threading.Thread | None = None

    def acquire(self, wait: bool = True) -> bool:
        watched, since = None, 0.0
        while True:
            asked = time.monotonic()
            number, record = self._current()
            if record.seconds and (number, record) != watched:
                if watched and not wait:
                    return False  # it was renewed, so its holder is alive
                watched, since = (number, record), time.monotonic()
            elif (not record.seconds or asked - since > record.seconds) and self._take(number + 1):
                return True
            time.sleep(_POLL_SECONDS * random.uniform(0.5, 1.5))

    def confirm(self) -> None:
        if max(self._numbers(), default=0) != self._number:
            raise StoreError(
                f"the lease {self._store.scheme}://{self._key} could not be renewed for {LEASE_SECONDS:g} s, and "
                "another process has taken it; run the command again"
            )

    def release(self) -> None:
        if self._renewer:
            self._released.set()
            self._renewer.join()
            self._renewer = None
            with suppress(StoreError):  # it will expire
                self._store.put(self._object(self._number), _Record(holder="", seconds=0).encoded())

    def _take(self, number: int) -> bool:
        record = _Record(holder=secrets.token_hex(16), seconds=LEASE_SECONDS)
        if not self._store.put_if_absent(self._object(number), record.encoded()):
            return False
        numbers = self._numbers()
        if max(numbers, default=0) != number:  # this number was used and deleted while we were slow
            return False
        for earlier in set(numbers) - {number}:
            self._store.delete(self._object(earlier))
        self._number = number
        self._released.clear()
        self._renewer = threading.Thread(target=self._renew, args=(record,), name="lease", daemon=True)
        self._renewer.start()
        return True

    def _renew(self, record: _Record) -> None:
        while not self._released.wait(record.seconds / _RENEWALS):
            record.renewals += 1
            with suppress(StoreError):  # `confirm` tells if that has cost the lease
                self._store.put(self._object(self._number), record.encoded())

    def _current(self) -> tuple[int, _Record]:
        while number := max(self._numbers(), default=0):
            try:
                return number, _Record.model_validate_json(self._store.get(self._object(number)))
            except ValidationError:
                return number, _Record(holder="unknown", seconds=LEASE_SECONDS)
            except FileNotFoundError:  # its successor has just deleted it
                time.sleep(_POLL_SECONDS)
        return 0, _Record(holder="", seconds=0)

    def _numbers(self) -> list[int]:
        return [int(name) for name in self._store.list(self._key) if name.isdecimal()]

    def _object(self, number: int) -> str:
        return f"{self._key}/{number:012}"
