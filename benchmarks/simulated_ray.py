"""As much of Ray as the dispatcher and the board use, in one process and on a clock that only sleeping moves."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import ray
from greenlet import getcurrent, greenlet

CALL_S = 1e-3  # each way


class Future:
    """What a call returns at once. `waiting` holds functions that wake those who want its value."""

    def __init__(self) -> None:
        self.done, self.value, self.waiting = False, None, list[Callable[[], None]]()


class SimulatedRay:
    """It stands for the modules `ray` and `time`. Each remote call is a coroutine."""

    exceptions = ray.exceptions

    def __init__(self) -> None:
        self.now, self._order = 0.0, itertools.count()
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._loop = greenlet(self._run_events)

    def monotonic(self) -> float:
        return self.now

    perf_counter = monotonic

    def sleep(self, seconds: float) -> None:
        self._at(self.now + seconds, getcurrent().switch)
        self._loop.switch()

    def spawn(self, work: Callable[[], object]) -> Future:
        """An exception in it ends the simulation."""
        future = Future()

        def run() -> None:
            future.value, future.done = work(), True
            for wake in future.waiting:
                self._at(self.now, wake)

        self._at(self.now, greenlet(run, self._loop).switch)
        return future

    def put(self, value: object) -> Future:
        future = Future()
        future.value, future.done = value, True
        return future

    def get(self, future: Future) -> Any:
        self.wait([future])
        return future.value

    def wait(
        self, futures: Sequence[Future], num_returns: int = 1, timeout: float | None = None
    ) -> tuple[list[Future], list[Future]]:
        if timeout != 0 and not any(each.done for each in futures):
            sleeper = [getcurrent()]

            def wake() -> None:
                if sleeper:
                    sleeper.pop().switch()

            for each in futures:
                each.waiting.append(wake)
            if timeout is not None:
                self._at(self.now + timeout, wake)
            self._loop.switch()
        ready = [each for each in futures if each.done][:num_returns]
        return ready, [each for each in futures if each not in ready]

    def remote(self, **_: object) -> Callable[[type], Any]:
        return lambda kind: _remote(lambda: _Handle(self, kind()))

    def kill(self, actor: object) -> None:
        """Its calls end by themselves."""

    def _at(self, time: float, event: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time, next(self._order), event))

    def _run_events(self) -> None:
        while True:
            self.now, _, event = heapq.heappop(self._events)
            event()


def _remote(call: Callable[..., Any]) -> Any:
    found = SimpleNamespace(remote=call)
    found.options = lambda **_: found
    return found


class _Handle:
    def __init__(self, simulation: SimulatedRay, actor: object) -> None:
        self._simulation, self._actor = simulation, actor

    def __getattr__(self, name: str) -> Any:
        return _remote(
            lambda *args, **kwargs: self._simulation.spawn(partial(self._call, name, args, kwargs))
        )

    def _call(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> object:
        self._simulation.sleep(CALL_S)
        given = [each.value if isinstance(each, Future) else each for each in args]
        value = getattr(self._actor, name)(*given, **kwargs)
        self._simulation.sleep(CALL_S)
        return value
