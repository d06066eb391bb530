"""Real mlx-lm, in a process of its own: importing it lowers the limit on open files. Run, this file is that process."""

import json
import subprocess
import sys
from importlib.util import find_spec

import numpy as np


def _in_mlx_lm(jobs):
    import pytest

    if not find_spec("mlx_lm"):
        pytest.skip("mlx-lm is not installed")
    done = subprocess.run(
        [sys.executable, "-P", __file__], input=json.dumps(jobs), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def served_logits(folders, ids):
    """For each folder, the logits from its quantized layers in float32, or the error that mlx-lm raises."""
    _in_mlx_lm([["predict", str(folder), ids.tolist()] for folder in folders])
    found = [np.load(f"{folder}.npy") for folder in folders]
    return [each if each.ndim else str(each) for each in found]


def convert(*jobs):
    """`mlx_lm.convert -q` for each source, destination and options."""
    _in_mlx_lm([["convert", str(source), str(out), options] for source, out, options in jobs])


if __name__ == "__main__":
    from pathlib import Path

    import mlx.core as mx
    import mlx_lm

    for kind, folder, *rest in json.load(sys.stdin):
        if kind == "convert":
            mlx_lm.convert(folder, rest[0], quantize=True, **rest[1])
            continue
        try:
            model = mlx_lm.utils.load_model(Path(folder))[0]
            model.set_dtype(mx.float32)
            np.save(f"{folder}.npy", np.array(model(mx.array(rest[0]))))
        except Exception as error:  # noqa: BLE001
            np.save(f"{folder}.npy", repr(error))
