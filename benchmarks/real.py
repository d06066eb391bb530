"""What the benchmarks on real models share."""

import argparse
import os
from pathlib import Path
from typing import Any

from quant.config import CalibrationConfig, DatasetConfig, EvalConfig, MethodConfig, ModelConfig
from quant.config.trial import Trial, make_trial
from quant.data import Data, load_calibration, load_data
from quant.models.sources import resolve_model

SMOL = "HuggingFaceTB/SmolLM2-135M"


def parser(description: str | None, models: list[str] | None = None) -> argparse.ArgumentParser:
    """Options for the model and the text. WikiText-2 comes from QUANTSWEEP_SHARED if it is set, else the Hub."""
    shared = os.environ.get("QUANTSWEEP_SHARED")
    found = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    found.add_argument("--model", default=models or SMOL, nargs="+" if models else None)
    found.add_argument("--data", default=f"{shared}/data/wikitext-2/test.parquet" if shared else "wikitext")
    found.add_argument(
        "--calibration", help="default: the validation.parquet beside --data, or a preset's own"
    )
    return found


def calibration_path(options: argparse.Namespace) -> str | None:
    """None stands for the dataset's own validation split."""
    beside = Path(_located(options.data)).with_name("validation.parquet")
    named = options.calibration or (str(beside) if beside.is_absolute() else None)
    return named and _located(named)


class Case:
    """One model on one dataset, in windows of 512 tokens, on CUDA where there is one."""

    def __init__(self, options: argparse.Namespace, max_tokens: int) -> None:
        import torch

        self.device: Any = "cuda" if torch.cuda.is_available() else "cpu"
        self.model = resolve_model(ModelConfig(name="model", path=_located(options.model), dtype="float32"))
        self.dataset = DatasetConfig(name="data", path=_located(options.data))
        self.data = load_data(self.dataset)
        self.eval = EvalConfig(window=512, max_tokens=max_tokens)
        self.source = CalibrationConfig(path=calibration_path(options))

    def trial(self, **settings: Any) -> tuple[Trial, Data, Data | None]:
        """The arguments of `Session.run`."""
        method = MethodConfig(**settings)
        calibration = load_calibration(self.dataset, self.source, self.data) if method.calibrated else None
        trial = make_trial(
            self.model,
            self.dataset,
            self.data.fingerprint,
            method,
            device=self.device,
            eval=self.eval,
            calibration=self.source,
            calibration_fingerprint=calibration and calibration.fingerprint,
        )
        return trial, self.data, calibration


def _located(path: str) -> str:
    return str(Path(path).resolve()) if Path(path).exists() else path
