"""`auto` shares its errors with `run`, but takes no spec. This gives their advice in terms that it has."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from quant.errors import QuantsweepError

_REWORDED = {
    r"set `trust_remote_code: true` on the model": "pass --trust-remote-code",
    r"set `column` to one of": "give that name to one of",
    r"add one, or set `column`": "add one",
    r" or, in a spec, name other data, as in `calibration: [^`]*`": ", or leave out --data",
    r"raise eval\.window, or set `eval\.score: all`": "give chats whose first reply comes sooner",
    r"lower (calibration\.windows or )?eval\.window(, or give more text)?": "give --data more text",
}
_SPEC_KEY = re.compile(r"\b(eval|calibration|resources|search)\.[a-z_]+|`hold_out")


@contextmanager
def own_advice() -> Iterator[None]:
    """Rewords the errors that leave the block."""
    try:
        yield
    except QuantsweepError as error:
        error.args = (for_auto(str(error)),)
        raise


def for_auto(message: str) -> str:
    """Rewords an error. Where only a spec can follow its advice, it says so.

    >>> for_auto("it runs code of its own; if you trust that code, set `trust_remote_code: true` on the model")
    'it runs code of its own; if you trust that code, pass --trust-remote-code'
    >>> for_auto("its end cannot be found; set `eval.score: all`")
    'its end cannot be found; set `eval.score: all`. That is a key of a spec, which `quantsweep run` takes'
    """
    for pattern, advice in _REWORDED.items():
        message = re.sub(pattern, advice, message)
    if _SPEC_KEY.search(message.rpartition(";")[2]):
        message += ". That is a key of a spec, which `quantsweep run` takes"
    return message
