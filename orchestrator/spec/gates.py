"""An entry of `gates`: a selector as in `exclude`, and absolute limits for the trials that it matches."""

from typing import Any

from pydantic import Field, ValidationError, ValidationInfo

from orchestrator.spec.problems import Problem, problems_in, refuse, unknown_key
from orchestrator.spec.selector import FIELDS, check_exclusion
from quant.config import Frozen


class Limits(Frozen):
    """What a trial's figures must stay within, whatever the baseline's were."""

    max_kl: float | None = Field(default=None, ge=0)
    max_kl_p99: float | None = Field(default=None, ge=0)
    max_perplexity: float | None = Field(default=None, ge=1)
    max_perplexity_increase: float | None = Field(default=None, ge=0)
    """The share by which perplexity may exceed that of the trial's own `base`."""
    max_wer: float | None = Field(default=None, ge=0)
    max_file_size_mb: float | None = Field(default=None, gt=0)
    min_task_scores: dict[str, float] | None = Field(default=None, min_length=1)
    """A key is `task/metric`, or a task's name for its first metric."""
    max_task_scores: dict[str, float] | None = Field(default=None, min_length=1)
    """The same for metrics in which lower is better."""
    min_answer_agreement: float | None = Field(default=None, ge=0, le=1)
    """This and the next two are shares that `eval.answers` measures."""
    max_answer_loops: float | None = Field(default=None, ge=0, le=1)
    min_tool_call_agreement: float | None = Field(default=None, ge=0, le=1)


def split_gate(gate: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns a gate's selector and its limits."""
    limits = {key: value for key, value in gate.items() if key in Limits.model_fields}
    return {key: value for key, value in gate.items() if key in FIELDS}, limits


def check_gate(entry: Any, info: ValidationInfo) -> dict[str, Any]:
    """Returns the entry with typed values, or raises all of its problems at once."""
    if not isinstance(entry, dict):
        refuse([((), entry, "must be a mapping such as {method: woq, bits: 8, max_kl: 0.01}")])
    known = [*FIELDS, *Limits.model_fields]
    problems: list[Problem] = [
        ((str(key),), value, unknown_key(key, known)) for key, value in entry.items() if key not in known
    ]
    selector, limits = split_gate(entry)
    if not problems and all(limit is None for limit in limits.values()):
        problems.append(((), entry, f"needs a limit: {', '.join(Limits.model_fields)}"))
    checked: dict[str, Any] = {}
    for check in (
        lambda: check_exclusion(selector, info) if selector else {},
        lambda: Limits.model_validate(limits).changed(),
    ):
        try:
            checked |= check()
        except ValidationError as error:
            problems += problems_in(error)
    if problems:
        refuse(problems)
    return checked
