"""Pins what a trial reads, besides its model and its data, to its content. It imports no torch."""

from pathlib import Path

from quant.config import EvalConfig
from quant.config.catalog import method_info
from quant.config.trial import GGUF_TEMPLATE, Trial, digest
from quant.data.tasks import harness_version, read_task
from quant.errors import InputError
from quant.models.card import card_fingerprint
from quant.models.checkpoint import file_hash
from quant.models.foreign import fetch_checkpoint
from quant.models.gguf_template import fetch_template
from quant.models.sources import fetch_model

CHECKPOINT, TASKS = "checkpoint", "tasks"
"""The keys of `Trial.inputs`."""


def tasks_fingerprint(eval: EvalConfig) -> str:
    """Hashes the harness's version, and the YAML, code and data of each local task."""
    version, local = harness_version(), [Path(task) for task in eval.tasks if Path(task).is_absolute()]
    return digest([version, [[file_hash(file) for file in read_task(path).files] for path in local]])


def with_local_inputs(trial: Trial, download: bool = True) -> Trial:
    """Checks that this node has the inputs that were planned. The trial that it returns names local paths."""
    if GGUF_TEMPLATE in trial.inputs and (download or Path(str(trial.model.gguf_template)).is_absolute()):
        fetch_template(trial.model)
    if TASKS in trial.inputs and tasks_fingerprint(trial.eval) != trial.inputs[TASKS]:
        raise InputError(
            "the files of eval.tasks, or the version of lm-evaluation-harness, are not those that were planned"
        )
    if has_other_card(trial):
        raise InputError(f"model {trial.model.name}: its name or its card is not the one that was planned")
    path = trial.method.path
    if path is None or not (download or Path(path).is_absolute()):
        return trial
    local = str(fetch_checkpoint(path, trial.inputs.get(CHECKPOINT)))
    return trial.model_copy(update={"method": trial.method.model_copy(update={"path": local})})


def holds_template(trial: Trial) -> bool:
    """Whether the trial's file has the chat templates and the card inside. They change its size, but not its id."""
    return method_info(trial.method.method).holds_template


def has_other_card(trial: Trial) -> bool:
    """Whether the trial's file would now hold another name or card than those that were planned."""
    planned = holds_template(trial) and trial.model.card
    return bool(planned) and card_fingerprint(fetch_model(trial.model, weights=False)) != planned


def work_key(trial: Trial) -> str:
    """Equal for the trials that one measurement answers."""
    inside = trial.model.unfingerprinted if holds_template(trial) else ()
    return " ".join([trial.trial_id, *filter(None, inside)])
