"""Decides whether a Triton kernel may run, by a check on its first use, and tells of those that may not."""

import contextlib
import logging
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar

import torch

from quant.errors import QuantsweepError

log = logging.getLogger("quant")
_faults: dict[tuple[torch.device, str, Hashable], str | None] = {}
_logged: set[str] = set()
_notes: ContextVar[dict[str, str] | None] = ContextVar("notes", default=None)


def fault(
    kernel: str, device: torch.device, variant: Hashable, check: Callable[[], str | None]
) -> str | None:
    """Returns what is wrong with a kernel on this device, if anything. `check` finds that out, once.

    Triton compiles other code for each `variant`, so each has a verdict of its own. Which path a trial takes
    then does not depend on the trials before it.
    """
    if (key := (device, kernel, variant)) not in _faults:
        # Meta tensors have no values, and nothing may wait for the GPU while a graph is captured.
        if device.type == "meta" or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return None
        try:
            with torch.no_grad():
                found = check()
        except (QuantsweepError, torch.OutOfMemoryError):
            raise  # neither is the kernel's fault
        except Exception as error:  # Triton's compiler raises errors of many kinds
            log.warning("the triton kernel for %s failed", kernel, exc_info=True)
            last_line = str(error).strip().rpartition("\n")[2][:200]
            found = f"does not compile or run ({type(error).__name__}: {last_line})"
        _faults[key] = found and f"the triton kernel for {kernel} {found}"
    return _faults[key]


def note_plain_path(cause: str) -> None:
    """Logs, once, that the plain path takes a kernel's place, and adds that to the open notes."""
    sentence = f"The plain path ran, since {cause.rstrip('.')}."
    if (notes := _notes.get()) is not None:
        notes.setdefault(cause.partition(" (")[0], sentence)  # one for all the variants that fail alike
    if sentence not in _logged:
        _logged.add(sentence)
        log.warning(sentence)


@contextlib.contextmanager
def noting(notes: dict[str, str]) -> Iterator[None]:
    """Within this, `notes` gets a sentence as a value for each kernel that is passed over."""
    token = _notes.set(notes)
    try:
        yield
    finally:
        _notes.reset(token)


def note_again(notes: dict[str, str]) -> None:
    """Adds what `noting` found, here or in another process, to the open notes."""
    if (current := _notes.get()) is not None:
        current.update({cause: sentence for cause, sentence in notes.items() if cause not in current})


def forget() -> None:
    """Has every kernel checked again."""
    _faults.clear()
    _logged.clear()
