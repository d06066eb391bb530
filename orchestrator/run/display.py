"""Shows a run's progress on standard error, as a live display on a terminal and as plain lines in a log."""

import sys
from dataclasses import dataclass, field
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner
from rich.table import Table
from rich.text import Text

from orchestrator.run.agenda import StageProgress, about
from orchestrator.store.run_log import RunningTask
from orchestrator.text import duration, printable

_BUSY_SHOWN = 12
_BAR_WIDTH = 24


@dataclass
class RunProgress:
    """How far a run is."""

    planned: int = 0
    done: int = 0
    failed: int = 0
    seconds_left: float | None = None
    running: list[RunningTask] = field(default_factory=list)

    def __str__(self) -> str:
        left = "" if not self.seconds_left else f", about {duration(self.seconds_left)} left"
        return f"{self.done:,}/{self.planned:,} done, {len(self.running)} running, {self.failed} failed{left}"

    def task(self, place: int) -> tuple[str, str]:
        """The name of a running task, and what it is doing."""
        task = self.running[place]
        return task.trial if task.call == "run" else f"{task.call}: {task.trial}", task.progress

    def bars(self) -> Table:
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(self.planned, self.done, width=_BAR_WIDTH), Text(str(self)))
        return bar


@dataclass
class SearchProgress(RunProgress):
    """How far a search with a goal is. It has no stages while the models are checked."""

    stages: list[StageProgress] = field(default_factory=list)
    doing: list[tuple[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.stages:
            return "checking the model and the data"
        return f"{about(self.seconds_left)} left" if self.seconds_left else "all done"

    def task(self, place: int) -> tuple[str, str]:
        return self.doing[place]

    def bars(self) -> Table:
        bars = Table.grid(padding=(0, 2))
        for name, share, amount, state in self.stages:
            bars.add_row(
                Text(name), ProgressBar(1, share, width=_BAR_WIDTH), Text(amount), Text(state, "dim")
            )
        bars.add_row(*[""] * bool(self.stages), Text(str(self), "bold"))
        return bars


class Display:
    """Shows messages, finished trials and the progress of one run."""

    def __init__(self) -> None:
        self._stream = sys.stderr  # a task in this process redirects sys.stderr into its own log
        console = Console(file=self._stream, highlight=False, markup=False, emoji=False)
        live = console.is_terminal and not console.is_dumb_terminal
        self._live = Live(console=console, transient=True, refresh_per_second=4) if live else None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live:
            self._live.stop()

    def say(self, text: str, style: str = "") -> None:
        """Prints a line that stays on the screen."""
        if self._live:
            self._live.console.print(Text(printable(text), style), soft_wrap=True)
            return
        try:
            print(printable(text), file=self._stream, flush=True)
        except OSError:
            return  # a closed pipe or a full log disk is no reason to stop measuring

    def finished(self, text: str, progress: RunProgress, failed: bool) -> None:
        """Reports a finished trial. A log has no status line, so there the run's progress is added to the text."""
        self.say(text if self._live else f"{text} [{progress}]", "red" if failed else "")

    def still_running(self, progress: RunProgress, place: int) -> None:
        """Gives a log a line about a task that is taking long. A terminal shows its running tasks all the time."""
        if not self._live:
            name, doing = progress.task(place)
            left = f" [{progress}]" if isinstance(progress, SearchProgress) else ""
            self.say(
                f"{name}: running for {duration(progress.running[place].seconds)}{doing and ', ' + doing}{left}"
            )

    def waiting(self, text: str) -> None:
        """Shows a spinner on a terminal while there is no progress to show."""
        if self._live:
            self._live.update(Spinner("dots", Text(text)))
            self._live.start()

    def show(self, progress: RunProgress) -> None:
        """Updates the live part."""
        if not self._live:
            return
        busy = Table.grid(padding=(0, 2))
        for number, task in enumerate(progress.running[:_BUSY_SHOWN]):
            name, doing = progress.task(number)
            place = task.node + (f" GPU {task.gpu_id}" if task.gpu_id else "")
            took = Text(duration(task.seconds), "dim")
            busy.add_row(Text(f"  {printable(name)}"), Text(doing), took, Text(place, "dim"))
        if hidden := len(progress.running[_BUSY_SHOWN:]):
            busy.add_row(Text(f"  and {hidden} more", "dim"))
        self._live.update(
            Group(progress.bars(), busy if progress.running else Spinner("dots", "starting workers"))
        )
        self._live.start()
