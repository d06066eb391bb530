"""A script that runs an export under mlx-lm. It reads its job as JSON, and imports nothing of quantsweep."""

import json
import sys
from typing import Any, NoReturn

import numpy as np
import psutil


def _not_here(cause: str) -> NoReturn:
    print(cause, file=sys.stderr)
    sys.exit(3)


def _predict(job: dict[str, Any]) -> None:
    try:
        import mlx.core as mx
        from mlx_lm import utils
    except (ImportError, ValueError) as error:  # the latter is a limit on open files that it cannot raise
        _not_here(f"it does not start on this machine: {' '.join(str(error).split())}")

    trust = {"trust_remote_code": job["trust"]}
    model, tokenizer = utils.load(job["folder"], tokenizer_config=trust, lazy=True)
    needed = utils.get_total_parameters(model) * utils.compute_bits_per_weight(model) / 8
    if mx.default_device() == mx.cpu:  # where MLX's quantized products are far slower than its dense ones
        model.set_dtype(mx.float32)
        model = utils.dequantize_model(model)
        needed += 4 * utils.get_total_parameters(model)
    if needed > psutil.virtual_memory().available:
        _not_here(f"it needs {needed / 1e9:,.1f} GB of memory, and less is free")
    ids = mx.array(job["windows"])
    logits = model(ids)[:, ids.shape[1] // 2 : -1].astype(mx.float32).flatten(0, 1)
    found = np.array(logits - mx.logsumexp(logits, axis=-1, keepdims=True))
    np.savez(job["out"], tokens=tokenizer.encode(job["text"]), log_probabilities=found)


if __name__ == "__main__":
    try:
        _predict(json.load(sys.stdin))
    except Exception as error:  # noqa: BLE001
        cause = " ".join(str(error).split())
        if "trust_remote_code" in cause:
            _not_here("its tokenizer has code of its own, which only --trust-remote-code runs")
        if isinstance(error, ImportError | MemoryError | OSError):
            _not_here(f"this machine cannot run it: {cause}")
        sys.exit(f"{type(error).__name__}: {cause}")
