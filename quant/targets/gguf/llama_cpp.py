"""Runs and times GGUF files with llama.cpp's own programs."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from quant.errors import FaultyExportError, UnsupportedError
from quant.targets.base import Speed
from quant.targets.gguf import llama_cpp_program
from quant.targets.predictions import Predictions

_PROMPT_TOKENS, _GENERATED_TOKENS = 128, 32
_TIMEOUT = 3600


def time_file(program: str, file: Path, threads: int, kv_cache: str = "none") -> Speed:
    """Raises `UnsupportedError` with the cause if the program fails."""
    # The program splits its arguments at commas, so the file is handed over under a name that has none.
    with file.open("rb") as opened:
        options = ["-m", f"/dev/fd/{opened.fileno()}", "-o", "json", "-r", 3, "-t", threads]
        options += [] if kv_cache == "none" else ["-fa", 1, "-ctk", kv_cache, "-ctv", kv_cache]
        done = _call(program, *options, "-p", _PROMPT_TOKENS, "-n", _GENERATED_TOKENS, fds=[opened.fileno()])
    if done.returncode:
        raise UnsupportedError(f"llama-bench failed: {_last_words(done)}")
    try:
        prompt, generation = json.loads(done.stdout)
        device = prompt["gpu_info"] or f"{threads} thread{'s' * (threads > 1)} of {prompt['cpu_info']}"
        timed = f"llama-bench timed {_PROMPT_TOKENS} tokens of prompt and {_GENERATED_TOKENS} of output"
        return Speed(float(prompt["avg_ts"]), float(generation["avg_ts"]), f"{timed}, on {device}.")
    except (ValueError, KeyError, TypeError) as error:
        raise UnsupportedError(f"llama-bench failed: {error}") from None


def run_file(file: Path, expected: Predictions) -> tuple[list[int], np.ndarray]:
    """The tokens and log-probabilities of `llama-perplexity`."""
    if (program := llama_cpp_program("llama-perplexity")) is None:
        raise UnsupportedError(
            "llama-perplexity is not in the folder that QUANTSWEEP_LLAMA_CPP names, or else on PATH"
        )
    count, width = len(expected.windows), len(expected.windows[0])
    with tempfile.TemporaryDirectory() as scratch:
        text, saved = Path(scratch, "text.txt"), Path(scratch, "logits")
        text.write_bytes(expected.text.encode())
        options = ["-m", file.absolute(), "-f", text, "--save-all-logits", saved]
        options += ["-c", width, "-b", width, "--chunks", count, "-t", torch.get_num_threads()]
        done = _call(program, *options)
        if done.returncode == 0 and (found := _saved_logits(saved, count, width)):
            return found
    if re.search(r"GGML_ASSERT\(.*add_eos", done.stderr):
        raise UnsupportedError("llama-perplexity takes no tokenizer that ends each text with a token")
    if (alone := _call(program, "--version")).returncode:
        raise UnsupportedError(f"{program} does not start: {_last_words(alone)}")
    raise FaultyExportError(_last_words(done))


def _call(program: str, *words: object, fds: Sequence[int] = ()) -> subprocess.CompletedProcess[str]:
    """The variables that set llama.cpp's options are left out, since they would change what it computes."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    try:
        done = subprocess.run(
            [program, *map(str, words)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
            pass_fds=fds,
            env=env | {"LLAMA_ARG_FIT": "off"},  # as a flag, older builds would refuse it
        )
    except OSError as error:
        raise UnsupportedError(f"{program} does not start: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UnsupportedError(f"{Path(program).name} did not finish in {_TIMEOUT // 60} minutes") from None
    if done.returncode == -9:
        raise UnsupportedError(f"{Path(program).name} was killed, perhaps for lack of memory")
    return done


def _last_words(done: subprocess.CompletedProcess[str]) -> str:
    lines = done.stderr.strip().splitlines() or [f"it exited with {done.returncode}"]
    return next((line for line in lines if "error" in line.lower()), lines[-1]).strip()[:300]


def _saved_logits(path: Path, count: int, width: int) -> tuple[list[int], np.ndarray] | None:
    """The tokens and log-probabilities that `--save-all-logits` wrote, or None if they are incomplete."""
    try:
        content = path.read_bytes()
        _, vocabulary, _, *tokens = np.frombuffer(content, "i4", 3 + count * width, offset=8).tolist()
        position = np.dtype([("step", "f4"), ("least", "f4"), ("codes", "u2", vocabulary + vocabulary % 2)])
        saved = np.frombuffer(content, position, count * (width - 1 - width // 2), 20 + 4 * len(tokens))
    except (OSError, ValueError):
        return None
    return tokens, saved["least"][:, None] + saved["step"][:, None] * saved["codes"][:, :vocabulary]
