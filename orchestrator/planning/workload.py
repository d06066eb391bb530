"""The work of a search with a goal, stage by stage, by the prices in `estimate`.

`auto` announces its sum, and a running search corrects the same figures by its pace.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from orchestrator.planning.estimate import (
    GUIDED_PASSES,
    QUANTIZING_TOKENS,
    SEQUENTIAL_PASSES,
    STATISTICS_PASSES,
    WRITING_PASSES,
    guessed_pace,
    reply_tokens,
    tuning_tokens,
)
from orchestrator.planning.sizing import scored_tokens
from orchestrator.spec import Search
from quant.config.measurement import Pass, Phase
from quant.config.trial import Trial

Stage = Literal["write", "forecast", "baseline", "race", "tune", "test"]
"""The baselines are the original, and the kept trials that do not race. `test` scores the others on the test text."""
Passes = dict[Pass | Phase, float]
"""The seconds of each part of a task, in order."""

_SENSITIVITY_SHARE = 0.3  # of the statistics
_UNDIVIDED = 0.15  # of a task: what every worker of a crew repeats, or waits for
LARGEST_CREW = 8
"""So many workers share a run's tasks, unless --workers asks for more."""


@dataclass(frozen=True)
class Workload:
    """What one model's search is expected to do. The texts are counted in tokens."""

    device: str
    pace: float
    """The seconds that a token takes."""
    window: int
    calibration: int
    validation: int
    test: int
    replies: int
    written: float
    """The model writes this share of all the text."""
    tables: int
    """The forecasts work out the errors of the formats so many times."""
    table_share: float
    """What one of those costs, against quantizing the model."""
    steps: int
    """Of tuning."""
    in_sequence: bool
    raced: int
    finalists: int
    compared: int
    """So many other trials are scored for comparison."""
    batch: int = 1
    """The windows of a step of tuning."""

    @classmethod
    def of(cls, trials: Sequence[Trial], rules: Search, cores: int) -> Self:
        """Guesses it from the trials that compete."""
        first, entrants = trials[0], len({trial.untuned.trial_id for trial in trials})
        window, finalists = first.eval.window or 0, min(entrants, len(rules.sizes_mb) or rules.finalists)
        return cls(
            first.device,
            guessed_pace(first.model.parameters, first.device, cores, first.dtype),
            window,
            calibration=window * max(each.calibration.windows if each.calibration else 0 for each in trials),
            validation=window * rules.max_windows,
            test=scored_tokens(first),
            replies=(first.eval.answers or 0) * first.eval.answer_tokens,
            written=1.0,  # which counts only if a text is missing
            tables=1,
            table_share=1.0,
            steps=max(trial.method.tune for trial in trials),
            in_sequence=any(trial.method.sequential for trial in trials),
            raced=finalists,
            finalists=finalists,
            compared=len(rules.keep),
            batch=max(trial.method.tune_batch for trial in trials),
        )

    @property
    def tasks(self) -> dict[Stage, int]:
        """How many each stage has, without the original's."""
        return {
            "write": int(self.written > 0),
            "forecast": 1,
            "baseline": self.compared,
            "race": self.raced,
            "tune": self.finalists if self.steps else 0,
            "test": self.finalists,
        }

    def passes(self, stage: Stage, trial: Trial | None = None, held: bool = True) -> Passes:
        """Of one task. Unless a worker has `held` the weights since their race, they are made again."""
        quantizing, tokens = QUANTIZING_TOKENS[self.device], Passes()
        if stage == "write":
            text = self.calibration + self.validation + self.test
            tokens["write"] = self.written * text * WRITING_PASSES[self.device]
        elif stage == "forecast":
            tokens["sensitivities"] = _SENSITIVITY_SHARE * STATISTICS_PASSES * self.calibration
            tokens["Hessians"] = (1 - _SENSITIVITY_SHARE) * STATISTICS_PASSES * self.calibration
            tokens["errors of the formats"] = self.tables * self.table_share * quantizing
        elif trial and not trial.method.quantizes:
            tokens = self._original
        else:
            if stage == "race":  # its share of what is worked out once
                shared = self.validation + self.in_sequence * GUIDED_PASSES * self.calibration
                tokens["reference"] = shared / max(1, self.raced)
            if anew := stage in ("baseline", "race") or not held:
                again = self.in_sequence and stage != "baseline"
                tokens["quantize"] = quantizing + again * (quantizing + SEQUENTIAL_PASSES * self.calibration)
            if stage == "tune" or (anew and trial):
                windows = trial.method.tune * trial.method.tune_batch if trial else self.steps * self.batch
                tokens["tune"] = tuning_tokens(windows, self.window)
            if stage in ("race", "tune"):
                tokens["eval"] = self.validation
            else:
                tokens["eval"], tokens["replies"] = self.test, reply_tokens(self.replies, self.device)
        return {name: self.pace * number for name, number in tokens.items()}

    @property
    def _original(self) -> Passes:
        return {"reference": self.test, "replies": reply_tokens(self.replies, self.device)}

    def seconds(self, workers: int) -> float:
        """The wall time of all of it."""
        work = {stage: [sum(self.passes(stage).values())] * tasks for stage, tasks in self.tasks.items()}
        work["baseline"].append(self.pace * sum(self._original.values()))
        return wall_seconds(work, workers, min(workers, LARGEST_CREW))


def wall_seconds(work: Mapping[Stage, Sequence[float]], workers: int, crew: int = 0) -> float:
    """The time for tasks of these lengths. Each stage waits for the one before it, and the baselines fill the gaps.

    In a `crew`, all but a share of each task is divided.

    >>> work = {"forecast": [60], "baseline": [10, 20], "race": [30, 30, 30]}
    >>> [wall_seconds(work, workers) for workers in (1, 2, 8)]
    [180.0, 105.0, 90.0]
    >>> round(wall_seconds(work, 8, crew=8))
    27
    """
    workers = max(workers, crew)
    share = _UNDIVIDED + (1 - _UNDIVIDED) / crew if crew else 1.0
    alone = {stage: max(share * max(tasks, default=0), sum(tasks) / workers) for stage, tasks in work.items()}
    beside = alone.pop("baseline", 0.0)
    return max(sum(map(sum, work.values())) / workers, sum(alone.values()), beside)
