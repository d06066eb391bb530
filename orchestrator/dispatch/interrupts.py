"""Turns Ctrl-C, SIGTERM and SIGHUP into a KeyboardInterrupt, which is never raised between a result and its row."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupts:
    """Handles these signals while it is entered. Off the main thread, where none arrive, it does nothing."""

    def __init__(self) -> None:
        self.requested = False
        self._holds = 0
        self._active = threading.current_thread() is threading.main_thread()

    def __enter__(self) -> "Interrupts":
        self._before = {number: signal.getsignal(number) for number in _SIGNALS}
        self.install()
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._before.items():
            if self._active and handler is not None:
                signal.signal(number, handler)

    def install(self) -> None:
        """Installs the handlers. It must be called again after `ray.init`, which takes SIGTERM for itself."""
        for number in _SIGNALS if self._active else ():
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as `nohup` leaves it
                signal.signal(number, self._handle)

    def _handle(self, number: int, frame: FrameType | None) -> None:
        first, self.requested = not self.requested, True
        # A second signal would only cut short the cleaning up after the first.
        if first and not self._holds:
            raise KeyboardInterrupt

    @contextmanager
    def held(self) -> Iterator[None]:
        """Within this block, a signal only sets `requested`."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    def check(self) -> None:
        """Raises if a signal has come."""
        if self.requested:
            raise KeyboardInterrupt
