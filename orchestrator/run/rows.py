"""Builds a row from a trial and its outcome."""

import functools
from importlib.metadata import PackageNotFoundError, version

from orchestrator.store.reader import Row
from orchestrator.tasks import Hardware, Outcome
from quant.config.measurement import Measurement
from quant.config.trial import Trial


@functools.cache
def own_version() -> str | None:
    """Returns the driver's version, which is also that of every worker's code, or None if it is not installed."""
    try:
        return version("quantsweep")
    except PackageNotFoundError:
        return None


def naming_columns(trial: Trial, device_name: str) -> Row:
    """The columns that differ between two trials with one `trial_id`."""
    return {
        "model": trial.model.name,
        "dataset": trial.dataset.name,
        "params": trial.params_label,
        "calibration": trial.calibration_label,
        "trial_key": trial.trial_key(device_name),
        "settings": trial.model_dump_json(),
    }


def build_row(trial: Trial, outcome: Outcome, hardware: Hardware, attempts: int) -> Row:
    """Builds the row of a trial. If the outcome holds no measurement, the row's status is `failed`."""
    measurement = outcome.value or Measurement(status="failed", error=outcome.error)
    row: Row = {
        **naming_columns(trial, hardware.device_name),
        **vars(hardware),
        "trial_id": trial.trial_id,
        "method": trial.method.label,
        "bits": trial.nominal_bits,
        "clip": trial.method.clip,
        "function": trial.method.function,
        "group_size": trial.method.group_size,
        "protocol": trial.protocol,
        "window": trial.eval.window,
        "cuda_graphs": trial.eval.cuda_graphs,
        "dtype": trial.dtype,
        "device": trial.device,
        "seed": trial.seed,
        "model_fingerprint": trial.model.fingerprint,
        "dataset_fingerprint": trial.dataset_fingerprint,
        "calibration_fingerprint": trial.calibration_fingerprint,
        "quantsweep_version": own_version(),
        "attempts": attempts,
        "trial_s": outcome.seconds,
    }
    if worker := outcome.worker:
        row |= {"node": worker.node, "gpu_id": worker.gpu_id, "threads": worker.threads}
        row["shared_timing"] = outcome.shared
    return row | {name: value for name, value in vars(measurement).items() if value is not None}
