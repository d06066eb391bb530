"""Runs the `quantsweep` command inside the test's own process."""

import io
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

import pytest

from orchestrator.cli import main


class Done(NamedTuple):
    code: int
    out: str
    err: str


def quantsweep(*arguments):
    with (
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as err,
        pytest.raises(SystemExit) as end,
    ):
        main([str(argument) for argument in arguments])
    return Done(end.value.code or 0, out.getvalue(), err.getvalue())
