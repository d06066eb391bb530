"""Waits for a server's answers, says so when they are late, and gives up on a server that has fallen silent.

A request has no deadline of its own, since a long listing or a large object may take minutes. While it is late, a small
one is sent beside it, and the server counts as silent only if nothing at all is answered.
"""

import math
import os
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from orchestrator.store.files import StoreError, logger

_Result = TypeVar("_Result")
_SETTING, _DEFAULT_SECONDS = "QUANTSWEEP_BUCKET_TIMEOUT", 40
_LATE_SECONDS = 8.0
_TICK_SECONDS = 0.1
_HURRIED_SHARE = (
    0.05  # of the timeout; a command that has given up still has a few requests with which to tidy up
)


class Patience:
    """One object serves all the threads that talk to a server."""

    def __init__(self) -> None:
        self._answers = 0
        self._warned = self._gave_up = -math.inf

    def result(self, request: Future[_Result], probe: Callable[[], Future[bytes]], what: str) -> _Result:
        """The request's result. It raises `TimeoutError`, and cancels the request, if the server stays silent."""
        probing: Future[bytes] | None = None
        # Ticks are counted, since a clock would also count the time for which this process was stopped.
        waited, silent, answers = 0.0, 0.0, self._answers
        try:
            timeout = _timeout()
            while not wait([request], _TICK_SECONDS).done:
                if probing and probing.done():
                    probing = None
                    self._answered()
                waited += _TICK_SECONDS
                silent, answers = (silent + _TICK_SECONDS) * (answers == self._answers), self._answers
                hurried = time.monotonic() - self._gave_up < timeout
                allowed = timeout * _HURRIED_SHARE if hurried else timeout
                if silent >= allowed:
                    self._gave_up = self._gave_up if hurried else time.monotonic()
                    raise TimeoutError(
                        f"its server has not answered for {timeout:g} s; check the server's address and the "
                        f"network, or allow more seconds in {_SETTING}"
                    )
                if not probing and silent >= allowed / 10:
                    probing = probe()
                if waited >= min(_LATE_SECONDS, timeout / 5) and time.monotonic() - self._warned > timeout:
                    self._warned = time.monotonic()
                    logger.warning("Still waiting for the server to %s, after %.0f s.", what, waited)
        finally:
            request.cancel()
            if probing:
                probing.cancel()
        self._answered()
        return request.result()

    def _answered(self) -> None:
        self._answers += 1
        self._gave_up = -math.inf


def _timeout() -> float:
    text = os.environ.get(_SETTING) or _DEFAULT_SECONDS
    try:
        if (seconds := float(text)) > 0:
            return seconds
    except ValueError:
        pass
    raise StoreError(f"{_SETTING} is {text!r}; set it to a number of seconds above 0")
