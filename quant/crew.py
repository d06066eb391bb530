"""Divides the work of one call among the workers that run it at the same time. It imports neither Ray nor torch.

Each of them runs the whole call. At a loop that goes through `shared`, it computes the pieces that no other has
claimed, and reads the rest. So a worker may join, leave or die at any time. A piece is named by all that decides it,
and is cut the same way for any number of workers, so they give the result that one would.
"""

import contextlib
import io
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

from quant.config.trial import digest

P = TypeVar("P")
V = TypeVar("V")
Later = Callable[[Callable[[], object]], None]
"""Runs functions in order on another thread, as `disk.in_background` does."""


class Dismissed(BaseException):
    """Ends a helper's call, since it is needed elsewhere or no longer. It is no fault of the trial."""


class _TakenError(BaseException):
    """All the pieces that are left are being computed by others."""


class Packed(NamedTuple):
    """A value in a form that can be sent without torch, and without copying its tensors."""

    pickled: bytes
    arrays: list[Any]


class Crew(Protocol):
    """One worker's view of the pieces that all share."""

    @property
    def dismissed(self) -> bool:
        """Whether this worker is to leave the call."""

    def take(self, keys: Sequence[str]) -> int | Iterable[Packed]:
        """Claims a free piece and returns its place. If none is free, it gives the first few that are done."""

    def latest(self, keys: Sequence[str]) -> Packed | None:
        """The last of these pieces that is done."""

    def claim(self, key: str) -> bool:
        """Claims a piece, if it is free."""

    def post(self, key: str, value: Packed) -> None:
        """Gives a claimed piece its value, which is copied before this returns."""

    def drop(self, keys: Sequence[str]) -> None:
        """Makes these pieces free again."""

    def pause(self) -> None:
        """Waits a moment for the others."""


_crew: ContextVar[Crew | None] = ContextVar("crew", default=None)
_fetcher: ContextVar[Callable[[Path], bool] | None] = ContextVar("fetcher", default=None)
_waits: ContextVar[bool] = ContextVar("waits", default=True)
_in_piece: ContextVar[bool] = ContextVar("in_piece", default=False)


@contextlib.contextmanager
def _setting(variable: ContextVar[V], value: V) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def working_in(crew: Crew | None) -> contextlib.AbstractContextManager[None]:
    """Within this, pieces are shared with the crew."""
    return _setting(_crew, crew)


def fetching_by(fetcher: Callable[[Path], bool] | None) -> contextlib.AbstractContextManager[None]:
    """Within this, `fetch` calls a function that copies a file from another node's cache, and says if one had it."""
    return _setting(_fetcher, fetcher)


def in_crew() -> bool:
    return _crew.get() is not None


def fetch(path: Path) -> bool:
    """Brings a file of the cache from another node, unless it is here. Returns whether it is here now."""
    return path.exists() or bool((fetcher := _fetcher.get()) and fetcher(path))


def leave_if_dismissed() -> None:
    """A piece is finished first."""
    if (crew := _crew.get()) and crew.dismissed and not _in_piece.get():
        raise Dismissed


def shared(
    name: Callable[[P], object] | None, parts: Sequence[P], work: Callable[[P], V], later: Later | None = None
) -> Iterator[V]:
    """`map(work, parts)`, where each is computed by one worker of the crew. A value that is an iterator is listed.

    `name` gives JSON data that says all that a part's value depends on, beside the model and the hardware. Without it
    nothing is shared. If `work` leaves writes for `later`, the others hear of a piece only after those.
    """
    if name is None or (crew := _crew.get()) is None:
        yield from map(work, parts)
        return
    keys, done, own = [digest(name(part)) for part in parts], 0, dict[int, Any]()
    while done < len(keys):
        if crew.dismissed:
            raise Dismissed
        others = [place for place in range(done, len(keys)) if place not in own]
        found = crew.take([keys[place] for place in others]) if others else ()
        if isinstance(found, int):
            place = others[found]
            own[place] = _compute(crew, keys[place], partial(work, parts[place]), later)
            continue
        before, ready = done, iter(found)
        while True:
            if done in own:
                yield own.pop(done)
            elif packed := next(ready, None):
                yield _unpacked(packed)
            else:
                break
            done += 1
        if done == before:
            if not _waits.get():
                raise _TakenError
            crew.pause()


def once(name: object, work: Callable[[], V]) -> V:
    """Work that is a single piece."""
    (value,) = shared(None if name is None else lambda _: name, [None], lambda _: work())
    return value


def without_waiting(work: Callable[[], object]) -> None:
    """Does what can be done of some work, and leaves it where it would wait for others."""
    with _setting(_waits, False), contextlib.suppress(_TakenError):
        work()


def is_first(name: object) -> bool:
    """Whether this worker is the first of a crew to come by here, of those that are still in their calls."""
    return bool((crew := _crew.get()) and crew.claim(digest(["first", name])))


def leave_mark(name: object, state: Callable[[], object], outdated: Iterable[object]) -> None:
    """Has one of the workers that come by here keep their state, in place of some pieces that led to it."""
    if (crew := _crew.get()) and crew.claim(key := digest(name)):
        _compute(crew, key, state, None)
        crew.drop([digest(each) for each in outdated])


def last_mark(names: Iterable[object]) -> Any:
    """The state under the last of these names that has one, or None."""
    found = (crew := _crew.get()) and crew.latest([digest(name) for name in names])
    return _unpacked(found) if found else None


def _compute(crew: Crew, key: str, work: Callable[[], object], later: Later | None) -> object:
    try:
        with _setting(_in_piece, True):
            value = work()
            value = list(value) if isinstance(value, Iterator) else value
        post = partial(crew.post, key, _packed(value))
        later(post) if later else post()
    except BaseException:
        crew.drop([key])
        raise
    return value


def _packed(value: object) -> Packed:
    torch, file, arrays = sys.modules.get("torch"), io.BytesIO(), list[Any]()

    class Pickler(pickle.Pickler):
        def persistent_id(self, part: Any) -> Any:
            if torch is None or not isinstance(part, torch.Tensor):
                return None
            arrays.append(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
            return len(arrays) - 1, part.dtype, tuple(part.shape), part.device

    Pickler(file).dump(value)
    return Packed(file.getvalue(), arrays)


def _unpacked(packed: Packed) -> Any:
    """Each tensor is a copy, on the kind of device that it came from."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, about: Any) -> Any:
            torch, (place, dtype, shape, device) = sys.modules["torch"], about
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
            tensor.view(-1).view(torch.uint8).numpy()[:] = packed.arrays[place]
            return tensor.to(device)

    return Unpickler(io.BytesIO(packed.pickled)).load()
