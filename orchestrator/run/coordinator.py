"""Turns a run's open trials into tasks, and the tasks' outcomes into rows."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from contextlib import ExitStack
from dataclasses import replace

from orchestrator.cluster.cluster import Cluster
from orchestrator.dispatch.base import Runner
from orchestrator.dispatch.interrupts import Interrupts
from orchestrator.planning.estimate import Estimator
from orchestrator.planning.plan import raise_together
from orchestrator.planning.streaming import streaming_notices, timeout_warnings
from orchestrator.planning.workload import Stage
from orchestrator.run.monitor import Monitor
from orchestrator.run.recorder import Recorder
from orchestrator.run.texts import writing_tasks
from orchestrator.tasks import Outcome, Task, WorkerInfo
from quant.config.trial import Trial


def sibling_key(trial: Trial) -> Hashable | None:
    """Returns a key that siblings share. It holds the dataset, because a worker keeps only one at a time."""
    return (key := trial.fit_key) and (trial.dataset.name, key)


class Coordinator:
    """Collects tasks, and starts workers only if there are any."""

    def __init__(
        self, cluster: Cluster, recorder: Recorder, monitor: Monitor, interrupts: Interrupts
    ) -> None:
        self.plan, self.cluster, self.recorder, self.monitor = cluster.plan, cluster, recorder, monitor
        self._interrupts, self._options = interrupts, cluster.options
        self.estimator = Estimator(self._options.results, recorder.open_trials, cluster.device_names)
        self._waiting: list[Task] = []
        self._runner: Runner | None = None
        self._later = (0, 0.0)
        self._problems: list[str] = []
        self._announced: set[str] = set()

    def submit(self, tasks: Iterable[Task]) -> None:
        """Queues tasks, or holds them until the checks have passed."""
        if self._runner is None:
            self._waiting += tasks
        else:
            self._runner.submit(tasks)

    def expect(self, tasks: int, cost: float) -> None:
        """Announces tasks that depend on those under way, so that workers are kept for them."""
        self._later = tasks, cost
        if self._runner is not None:
            self._runner.expected, self._runner.expected_cost = self._later

    def measure(self, trial: Trial, follows: WorkerInfo | None = None, stage: Stage = "baseline") -> Task:
        """The task that scores a trial in full."""
        cost = self.estimator.cost(trial)
        task = Task("run", trial, self.record, (), cost, sibling_key(trial), follows, wanted=self._unanswered)
        return self.monitor.agenda.add(stage, task, held=bool(follows))

    def record(self, task: Task, outcome: Outcome) -> None:
        """Gives the task's trial its row."""
        if outcome.fault != "unwanted" and self.recorder.is_open(task.trial):
            hardware = outcome.worker.hardware if outcome.worker else self.cluster.fallback_hardware()
            self.recorder.record(task.trial, outcome, hardware, task.attempts)

    def run(self, stack: ExitStack) -> None:
        """Checks every model against its data, and then runs every task to its end."""
        if not self._waiting:
            return
        trials = self.recorder.open_trials or [task.trial for task in self._waiting]
        self._announce_streaming(trials, self.cluster.gpu_sizes)
        crew = self.cluster.crew(trials)
        self.cluster.start(trials)
        self._interrupts.install()
        runner = self._make_runner()
        stack.callback(runner.close)
        runner.crew = self.monitor.agenda.crew = crew
        runner.expected = len(self._waiting) + self._later[0]
        runner.submit(self._checks(trials))
        runner.drain()
        raise_together(self._problems)
        self._write_texts(runner, [*trials, *(task.trial for task in self._waiting)])
        self._runner = runner
        self.expect(*self._later)
        runner.submit(self._waiting)
        self._waiting = []
        runner.drain()

    def _write_texts(self, runner: Runner, trials: list[Trial]) -> None:
        def failed(task: Task, outcome: Outcome) -> None:
            pair = task.trial.model.name, task.trial.dataset.name
            outcome = replace(outcome, error=f"the mixed text could not be written: {outcome.error}")
            for trial in self.recorder.open_trials:
                if (trial.model.name, trial.dataset.name) == pair:
                    self.record(replace(task, trial=trial), outcome)

        tasks = writing_tasks(self.plan, trials, self._options.results, self.monitor.note, failed)
        for task in tasks:
            task.cost = self.estimator.cost(task.trial)
            self.monitor.agenda.add("write", task)
        self.monitor.announce()
        for task in tasks:
            tokens = sum(amount.count * amount.length for amount in task.arguments)
            self.monitor.say(f"{task.trial.model.name}: writing {tokens:,} tokens of the mixed text")
        runner.submit(tasks)
        runner.drain()
        runner.resend_corpora()

    def _make_runner(self) -> Runner:
        shared = (self.cluster, self._interrupts, self.monitor)
        if self._options.in_process:
            from orchestrator.dispatch.inline import InlineRunner

            return InlineRunner(*shared)
        from orchestrator.dispatch.dispatcher import Dispatcher

        return Dispatcher(*shared)

    def _checks(self, trials: list[Trial]) -> list[Task]:
        kinds: dict[tuple[str, str], dict[Hashable, Trial]] = defaultdict(dict)
        for trial in trials:
            kind = trial.method.method, trial.method.calibrated, trial.method.path
            kinds[trial.model.name, trial.dataset.name][kind] = trial
        samples = [tuple(sample.values()) for sample in kinds.values()]
        return [Task("check", sample[0], self._checked, sample) for sample in samples]

    def _checked(self, task: Task, outcome: Outcome) -> None:
        size = outcome.worker and outcome.worker.device_memory_bytes
        if outcome.fault in ("input", "node"):
            self._problems.append(str(outcome.error))
        elif outcome.fault:
            self._problems.append(
                f"cannot check {task.trial.model.name} on {task.trial.dataset.name}: {outcome.error}"
            )
        elif size and not self.cluster.gpu_sizes:  # the device was not known before a worker held it
            trials = [
                trial for trial in self.recorder.open_trials if trial.model.name == task.trial.model.name
            ]
            self._announce_streaming(trials, [size])

    def _announce_streaming(self, trials: list[Trial], gpu_sizes: list[int]) -> None:
        share = self.cluster.request.gpus
        for notice in streaming_notices(trials, gpu_sizes, share):
            if notice not in self._announced:
                self._announced.add(notice)
                self.monitor.say(notice)
        if gpu_sizes and not self._options.in_process:
            timeout = self.plan.spec.resources.timeout
            for warning in timeout_warnings(
                trials, min(gpu_sizes) * share, timeout, self.estimator.streamed_seconds
            ):
                self.monitor.note(warning)

    def _unanswered(self, task: Task, worker: WorkerInfo) -> bool:
        """Whether the trial must still run. A worker on unforeseen hardware may find a row to reuse after all."""
        if worker.hardware not in self.cluster.hardware:
            self.recorder.reuse([task.trial], [worker.hardware])
        return self.recorder.is_open(task.trial)
