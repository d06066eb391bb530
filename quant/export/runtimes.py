"""Runs an export under the runtime that loads it, and compares its predictions with those in its receipt."""

import contextlib
import gc
import io
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import transformers

from quant.config.hardware import llama_cpp_program
from quant.errors import FaultyExportError, InputError, UnsupportedError
from quant.export.receipt import Predictions, Receipt
from quant.extras import require_extra
from quant.models.checkpoint import config_parameters, read_config
from quant.models.loading import auto_class
from quant.targets.packed.reader import load_quantized
from quant.targets.predictions import gap, has_same_tokens, log_probabilities

_TIMEOUT = 3600
_LOADERS = {"gguf": "llama.cpp", "packed": "load_quantized"}


class Run(NamedTuple):
    sentence: str
    """What the runtime did, or why it was not run."""
    failed: bool = False


def run_export(folder: Path, receipt: Receipt, trust_remote_code: bool = False) -> Run:
    """The folder's files must be those of the receipt."""
    runtime, expected = _LOADERS.get(receipt.format, "transformers"), receipt.predictions
    if expected is None:
        cause = "only text models are" if receipt.trial_id else "no sweep scored it"
        return Run(f"It was not run, because {cause}.")
    gc.collect()  # the model that was exported must not be held beside this one
    try:
        if receipt.format == "gguf":
            tokens, found = _under_llama_cpp(folder / receipt.weights[0], expected)
        else:
            with contextlib.redirect_stderr(io.StringIO()):  # compressed-tensors' bars and false warnings
                tokens, found = _under_transformers(folder, receipt.format, expected, trust_remote_code)
        if not has_same_tokens(expected, tokens):
            return Run(f"{runtime} splits a text into other tokens than the scored model did.", failed=True)
        distance = gap(expected, found)
    except (UnsupportedError, OSError) as cause:  # the latter is a full or read-only temporary folder
        return Run(f"It was not run under {runtime}, because {cause}.")
    except (FaultyExportError, IndexError) as cause:
        return Run(f"{runtime} cannot run it: {cause}", failed=True)
    same = distance <= expected.tolerance
    return Run(
        f"Under {runtime} its predictions are {'' if same else 'not '}the scored model's: at {len(found)} positions, "
        f"their log-probabilities differ by {distance:.3f} on average, and {expected.tolerance:.3f} is allowed.",
        failed=not same,
    )


def _under_llama_cpp(file: Path, expected: Predictions) -> tuple[list[int], np.ndarray]:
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


def _call(*words: object) -> subprocess.CompletedProcess[str]:
    """The variables that set llama.cpp's options are left out, since they would change what it computes."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    try:
        done = subprocess.run(
            list(map(str, words)),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_TIMEOUT,
            env=env | {"LLAMA_ARG_FIT": "off"},  # as a flag, older builds would refuse it
        )
    except OSError as error:
        raise UnsupportedError(f"{words[0]} does not start: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise UnsupportedError(f"llama-perplexity did not finish in {_TIMEOUT // 60} minutes") from None
    if done.returncode == -9:
        raise UnsupportedError("llama-perplexity was killed, perhaps for lack of memory")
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


def _under_transformers(
    folder: Path, format: str, expected: Predictions, trust: bool
) -> tuple[list[int], np.ndarray]:
    if expected.dtype is None:
        raise UnsupportedError("only vLLM loads it")
    if format == "compressed-tensors":
        try:
            require_extra(format, "that")
        except InputError as error:
            raise UnsupportedError(str(error)) from None
    dtype, config = getattr(torch, expected.dtype), read_config(folder)
    needed = (config_parameters(config) or 0) * (1 if format == "packed" else dtype.itemsize)
    if needed > psutil.virtual_memory().available:
        raise UnsupportedError(f"it needs {needed / 1e9:,.1f} GB of memory, and less is free")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trust)
        model = _loaded(folder, format, dtype, trust)
        tokens = tokenizer(expected.text, verbose=False)["input_ids"]
        with torch.no_grad():  # compressed-tensors unpacks the layers in their first pass
            model(input_ids=torch.tensor(expected.windows)[:1, :2], use_cache=False)
        return tokens, log_probabilities(model, expected.windows)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise UnsupportedError("it has code of its own, which only --trust-remote-code runs") from None
        cause = str(error).strip().partition("\n")[0][:300]
        if isinstance(error, ImportError | MemoryError) or "can't allocate memory" in cause:
            raise UnsupportedError(f"this machine cannot load it: {cause}") from None
        raise FaultyExportError(f"{type(error).__name__}: {cause}") from error


def _loaded(folder: Path, format: str, dtype: torch.dtype, trust: bool) -> Any:
    if format == "packed":
        return load_quantized(folder, trust_remote_code=trust)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
    return auto_class("text", config, whole=True).from_pretrained(
        folder, dtype=dtype, trust_remote_code=trust
    )
