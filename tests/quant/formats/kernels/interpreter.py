"""The same checks run under Triton's interpreter, and on a GPU where there is one."""

import os
import re
import subprocess
import sys

import pytest

INTERPRETING = os.environ.get("TRITON_INTERPRET") == "1"
on_each_device = pytest.mark.parametrize(
    "device", ["cpu"] if INTERPRETING else [pytest.param("cuda", marks=pytest.mark.gpu)]
)


def passed_under_the_interpreter(file, keyword, marks="not slow"):
    """Triton chooses between compiling and interpreting when it is imported, hence a new process."""
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        file,
        "-k",
        keyword,
        "-m",
        marks,
    ]
    done = subprocess.run(
        command, env={**os.environ, "TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-5000:]
    return int(re.search(r"(\d+) passed", done.stdout)[1])
