"""Scores GGUF files with `llama-perplexity --kl-divergence` on given tokens."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import llama_cpp
from quant.models.head import float32_logits
from quant.models.original import Original
from quant.products import accurate_to

_DEPTH, _STEPS = 16, 65535


class Kl(NamedTuple):
    mean: float
    stderr: float


@torch.inference_mode()
def write_reference(path: Path, model: str, windows: list[list[int]]) -> None:
    """Writes the original's predictions in float32, in the file format of `--kl-divergence-base`.

    llama-perplexity could write that itself, but only from text, in which it would not find a chat's special tokens.
    """
    held = llama_cpp.load_as_stored(model)
    original = Original(held, held.dtype, torch.float32, torch.device("cpu")).copy()
    width, vocabulary = len(windows[0]), held.config.vocab_size
    with path.open("wb") as file, float32_logits(original), accurate_to("float32"):
        file.write(b"_logits_" + np.array([width, vocabulary, len(windows)], "<i4").tobytes())
        file.write(np.array(windows, "<i4").tobytes())
        for window in windows:
            found = (
                original(torch.tensor([window]), use_cache=False).logits[0, width // 2 : -1].log_softmax(-1)
            )
            for row in found.numpy():
                least = max(row.min(), row.max() - _DEPTH)
                step = (row.max() - least) / _STEPS
                codes = np.pad(np.rint((row - least).clip(0) / step), (0, vocabulary % 2))
                file.write(np.array([step, least], "<f4").tobytes() + codes.astype("<u2").tobytes())


def kl_under_llama_cpp(file: Path, reference: Path, width: int) -> Kl:
    """The mean KL over the second half of each window, with the standard error that llama-perplexity gives."""
    options = ["-c", width, "-b", width, "-t", torch.get_num_threads(), "--kl-divergence"]
    output = llama_cpp.run_program(
        "llama-perplexity", "-m", file, "--kl-divergence-base", reference, *options
    )
    found = re.search(r"Mean\s+KLD:\s*(\S+) ±\s*(\S+)", output)
    assert found, output
    return Kl(float(found[1]), float(found[2]))
