"""Turns a row into a trial that is safe to run. Anyone may have written the row, so it chooses no code."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from orchestrator.text import printable
from quant.config import DTYPE_BITS
from quant.config.catalog import method_info
from quant.config.model import ResolvedModel
from quant.config.trial import Trial
from quant.errors import InputError
from quant.models.own_code import own_code


def stored_trial(row: Mapping[str, Any]) -> Trial:
    """The row's trial, with its method's class from the installed catalog."""
    try:
        trial = Trial.model_validate_json(row["settings"])
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "settings"
        raise _unusable(row, f"{where}: {first['msg'].removeprefix('Value error, ')}") from error
    if row["compute_dtype"] not in (None, *DTYPE_BITS):
        raise _unusable(row, f"its compute_dtype {row['compute_dtype']!r} is no floating-point type")
    model: ResolvedModel | None = trial.model
    while model:
        # A revision becomes part of a path in the Hub's cache.
        if not Path(model.path).is_absolute() and not re.fullmatch("[0-9a-f]{40}", model.revision or ""):
            raise _unusable(row, f"it names no commit of {model.path}")
        model = model.base
    return trial.model_copy(update={"implementation": method_info(trial.method.method).implementation})


def with_own_trust(trial: Trial, trusted: bool) -> Trial:
    """Keeps the row's `trust_remote_code` only if the user gives it now, or has run that code here before."""
    model = trial.model
    if trusted or not model.trust_remote_code:
        return trial
    advice = "If you trust that code, pass --trust-remote-code"
    try:
        code = own_code(model)
    except InputError as error:
        raise InputError(printable(f"model {model.name} runs code of its own; {error}. {advice}")) from error
    if not code.modules:
        return trial.model_copy(update={"model": model.model_copy(update={"trust_remote_code": False})})
    if not code.has_run_here:
        files = sorted({str(module.folder / name) for module in code.modules for name in module.hashes})
        raise InputError(
            printable(
                f"model {model.name} was measured with code of its own, and there is no record that you have "
                f"run it on this machine: {', '.join(files)}. {advice}"
            )
        )
    return trial


def _unusable(row: Mapping[str, Any], cause: str) -> InputError:
    return InputError(printable(f"trial {row['trial_id']} cannot be exported: {cause}"))
