"""Gives a run's corpora the `mixed` text of each model: from the results, or from a worker that writes it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from orchestrator.planning.plan import Plan
from orchestrator.store.location import Location
from orchestrator.store.texts import has_text, keep_text, read_text
from orchestrator.tasks import Outcome, Task
from quant.config.trial import Trial
from quant.data import MixedData
from quant.data.identity import text_key
from quant.data.mixed import Amount

_Missing = dict[str, tuple[MixedData, Amount]]


def writing_tasks(
    plan: Plan,
    trials: Sequence[Trial],
    results: Location,
    note: Callable[[str], None],
    failed: Callable[[Task, Outcome], None],
) -> list[Task]:
    """Reads the texts that these trials need, and returns a task for each model and dataset that lacks some."""

    def written(missing: _Missing, task: Task, outcome: Outcome) -> None:
        if outcome.fault:
            failed(task, outcome)
            return
        for (key, (data, _)), documents in zip(missing.items(), outcome.value, strict=True):
            assert data.written is not None
            data.written[key] = keep_text(results, key, documents)

    groups: dict[tuple[str, str], list[Trial]] = defaultdict(list)
    for trial in trials:
        groups[trial.model.name, trial.dataset.name].append(trial)
    tasks = []
    for trial, *_ in groups.values():
        missing: _Missing = {}
        for data, amount in _needs(plan, trial):
            assert data.written is not None
            if (found := read_text(results, key := text_key(trial, amount))) is not None:
                data.written[key] = found
                continue
            if has_text(results, key):
                note(
                    f"texts/{key}.json is damaged, so it is written again, and may differ from what older rows saw"
                )
            missing[key] = data, amount
        if missing:
            amounts = tuple(amount for _, amount in missing.values())
            tasks.append(Task("write", trial, partial(written, missing), amounts))
    return tasks


def _needs(plan: Plan, trial: Trial) -> Iterator[tuple[MixedData, Amount]]:
    corpus, window = plan.corpora[trial.dataset.name], trial.eval.window or 0
    if isinstance(other := corpus.calibration, MixedData):
        pair = trial.model.name, trial.dataset.name
        if any(
            (model.name, data.name) == pair and each.calibrated for model, data, each in plan.combinations
        ):
            yield other, other.calibrated(corpus.reserved_for(trial.model), window)
        if corpus.raced:
            yield other, other.raced(window)
    if isinstance(scored := corpus.scored, MixedData):
        yield scored, scored.tested(trial.eval.max_tokens, window)
