"""Quantizes one candidate exactly as `auto` does at some effort, without the races and the scoring around it."""

import os
import time
from pathlib import Path
from typing import Any

from orchestrator.auto.effort import EFFORTS
from orchestrator.planning.plan import make_plan
from orchestrator.spec import SweepSpec
from orchestrator.spec.document import Document
from orchestrator.store.texts import keep_text, read_text
from quant.config import ModelConfig
from quant.data import MixedData
from quant.data.identity import text_key
from quant.models.sources import resolve_model
from quant.runtime.quantizer import quantize_trial
from quant.runtime.session import Session


class Candidate:
    """An entry of a spec's `methods`. The written text and the statistics stay in the folder."""

    def __init__(self, model: str, folder: Path, entry: dict[str, Any], effort_name: str) -> None:
        os.environ["QUANTSWEEP_CACHE"] = str(folder / "cache")
        resolved = resolve_model(ModelConfig(name="model", path=model))
        assert resolved.shape and resolved.parameters
        effort = EFFORTS[effort_name].for_width(max(resolved.shape.hidden, resolved.shape.intermediate))
        bits = entry.get("bits") or 8e6 * entry["target_mb"] / resolved.parameters
        more = effort.settings(entry, bits)
        document = {
            "name": "candidate",
            "models": [model],
            "datasets": ["mixed"],
            "eval": {"window": effort.window},
            "calibration": {"windows": effort.calibration_windows},
            "methods": [more | {"tune": more.get("tune", [0])[-1]} | entry],
        }
        plan = make_plan(SweepSpec.from_document(Document(document), "benchmark", Path.cwd()))
        (corpus,), self.trial, self._session = plan.corpora.values(), plan.trials("cpu")[-1], Session("cpu")
        assert isinstance(corpus.calibration, MixedData) and corpus.calibration.written is not None
        self._data, amount = (
            corpus.calibration,
            corpus.calibration.calibrated(effort.calibration_windows, effort.window),
        )
        if (text := read_text(folder / "results", key := text_key(self.trial, amount))) is None:
            started = time.process_time()
            text = keep_text(folder / "results", key, *self._session.write(self.trial, [amount]))
            print(
                f"Writing the calibration text took {(time.process_time() - started) / 60:.1f} CPU minutes."
            )
        corpus.calibration.written[key] = text

    def quantized(self) -> Any:
        """The quantized model."""
        loaded = self._session.load(self.trial)
        quantized, _ = quantize_trial(loaded, self.trial, self._data)
        print(self.trial.params_label, *quantized.method.notes, flush=True)
        return quantized.model(loaded.original)
