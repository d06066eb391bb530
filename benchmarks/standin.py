"""A session that sleeps in place of a trial and imports no torch, to measure what surrounds the trials."""

import json
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from quant.config.hardware import cpu_name
from quant.config.measurement import Measurement
from quant.config.trial import Trial
from quant.data import Data


def write_model(folder: Path, seconds: float = 0.0, weight: float = 0.0) -> Path:
    """A folder that passes for a checkpoint. Each of its trials takes `seconds`."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"model_type": "llama", "max_position_embeddings": 128, "seconds": seconds}
    (folder / "config.json").write_text(json.dumps(config))
    save_file({"weight": np.full((8, 8), weight, np.float32)}, folder / "model.safetensors")
    return folder


class SleepingSession:
    """Its rows hold when the trial began and ended, in `window_nll`."""

    device_memory_bytes = None

    def __init__(self, device: str, cache_bytes: int | None = None) -> None:
        self.device_name = cpu_name()

    def check(self, trial: Trial, data: Data, calibration: Data | None = None) -> None:
        """Accepts every trial."""

    def run(
        self, trial: Trial, data: Data, calibration: Data | None = None, siblings: Sequence[Trial] = ()
    ) -> Measurement:
        """Sleeps, and makes up figures that depend on the width alone."""
        began = time.time()
        time.sleep(json.loads((Path(trial.model.path) / "config.json").read_text())["seconds"])
        bits = trial.nominal_bits or 4
        return Measurement(
            bits_per_weight=bits,
            model_size_mb=bits,
            perplexity=10 + 4.0**-bits,
            accuracy=0.5,
            logits_dtype="float32",
            kl_divergence=4.0**-bits,
            eval_tokens=256,
            time_ms=1.0,
            peak_mem_alloc_mb=bits,
            peak_mem_reserv_mb=bits,
            window_nll=[began, time.time()],
        )
