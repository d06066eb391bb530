"""The evidence for the picks of several sizes: their table, their chart, and which suits which memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from orchestrator.auto.behaviour import replies_table
from orchestrator.auto.evidence import Evidence, Table, filled, with_error
from orchestrator.auto.proposal import Proposal
from orchestrator.auto.request import describe_memory
from orchestrator.choice.paired import standard_error
from orchestrator.query.answers import answer_faults
from orchestrator.query.labels import size_text
from orchestrator.report.page import asset
from orchestrator.report.svg import Plot, Scale, mark
from orchestrator.store.manifest import Pick
from orchestrator.store.reader import Row
from quant.targets.base import Speed
from quant.targets.registry import CONTAINERS, RUNTIMES

_MEMORIES_GB = [size * 2**power for power in range(-2, 11) for size in (1, 1.5)]


@dataclass
class Family:
    """It shows itself as an `Evidence` does."""

    proposal: Proposal
    members: list[Evidence]
    """One for each size that has a working pick, from the smallest up."""
    names: dict[str, str] = field(default_factory=dict)
    """The file or the subfolder of each trial's id, once they are written."""
    speeds: dict[str, Speed] = field(default_factory=dict)
    failures: list[str] = field(default_factory=list)
    """A sentence for each size that has no working pick."""

    @classmethod
    def of(cls, proposal: Proposal, picks: Sequence[Pick], rows: Sequence[Row]) -> Self:
        family, by_size = cls(proposal, []), {pick.max_size_mb: pick for pick in picks}
        for size in proposal.candidates.sizes_mb:
            cause = "no candidate fills more than a smaller size"
            if pick := by_size.get(size):
                evidence, cause = Evidence.of(proposal, pick, rows), "no candidate fits"
                if pick.met and (row := evidence.finalists[0])["status"] == "ok":
                    family.members.append(evidence)
                    continue
                if pick.met:
                    cause = f"its trial is {row['status']}: {row['error']}"
            family.failures.append(f"There is no file for {size:,.12g} MB, since {cause.rstrip('.')}.")
        return family

    @property
    def timed(self) -> list[Row]:
        return [member.finalists[0] for member in self.members]

    def tables(self) -> list[Table]:
        first, usual_name = self.members[0], self.proposal.candidates.usual_name
        shown = [(self.names[row["trial_id"]], "", row) for row in self.timed]
        shown += [(usual_name, "the usual choice", first.usual)] if first.usual else []
        shown += [("original", "", first.base)] if first.base else []
        replies = replies_table([(f"{size_text(row['file_size_mb'])} MB", row) for row in self.timed])
        return [filled([self._cells(*each) for each in shown]), *filter(None, [self._suited(), replies])]

    def _cells(self, name: str, remark: str, row: Row) -> Mapping[str, str]:
        memory, speed = self.proposal.candidates.memory, self.speeds.get(row["trial_id"])
        cells = {"file": name, "": remark, "file MB": size_text(row["file_size_mb"])}
        figures = {
            "bits per weight": (None if row is self.members[0].base else row["bits_per_weight"], ".2f"),
            "same top token": (row["top1_agreement"], ".1%"),
            "perplexity": (row["perplexity"], ".3f"),
            "prompt tok/s": (speed and speed.prompt, ",.0f"),
            "output tok/s": (speed and speed.generation, ",.1f"),
        }
        cells["memory"] = describe_memory(memory.total(row["file_size_mb"] * 1e6)) if memory else ""
        kl = row["kl_divergence"]
        cells["test KL"] = with_error(kl, standard_error(row["window_kl"]) or None) if kl else ""
        return cells | {
            key: "" if value is None else format(value, style) for key, (value, style) in figures.items()
        }

    def _suited(self) -> Table | None:
        """The largest file for each common amount of memory, where that is another than for the one before."""
        if not (memory := self.proposal.candidates.memory):
            return None
        least: dict[str, float] = {}
        for size in (gigabytes * 1e9 for gigabytes in _MEMORIES_GB):
            if fitting := [row for row in self.timed if memory.total(row["file_size_mb"] * 1e6) <= size]:
                least.setdefault(self.names[fitting[-1]["trial_id"]], size)
        cells = [[describe_memory(size), name] for name, size in least.items()]
        return (["free memory", "take"], cells) if cells else None

    def sentences(self) -> list[str]:
        candidates, first = self.proposal.candidates, self.members[0]
        runtime, row = RUNTIMES[candidates.goal.runtime], first.finalists[0]
        found = [
            f"Each size spends its bytes where they remove the most KL. All were scored on the same "
            f"{row['eval_tokens']:,} test tokens of {row['dataset']}, and each ± is one standard error.",
            *candidates.notes,
            *self.failures,
            *(
                sentence
                for member in self.members
                for sentence in member.tuning(f"{self.names[member.finalists[0]['trial_id']]}'s")
            ),
            *(
                f"Warning: {self.names[r['trial_id']]} {fault}."
                for r in self.timed
                for fault in answer_faults(r)
            ),
        ]
        if memory := candidates.memory:
            held = f"The memory holds the weights and a 16-bit KV cache of {memory.context:,} tokens"
            found.append(
                f"{held}. {runtime.title} needs more for its own buffers."
                if memory.buffers is None
                else f"{held}, and the buffers of {runtime.command[0]} with {' '.join(memory.options)}."
            )
        if first.usual:
            found.append(CONTAINERS[runtime.container].origins[first.usual["method"]])
        if row.get("kl_by_kind"):
            found.append(
                "The model wrote the mixed text itself, and calibration saw text like it, so expect other figures "
                "on text by people."
            )
        return found + [speed.protocol for speed in self.speeds.values()][:1]

    def chart(self) -> str:
        """KL against size, as an SVG file. The usual choice is a point beside the family's line."""
        usual = [*filter(None, [self.members[0].usual])]
        sizes, kls = ([row[key] for row in self.timed + usual] for key in ("file_size_mb", "kl_divergence"))
        legend = [("these files", 0), *((self.proposal.candidates.usual_name, 1) for _ in usual)]
        titles = "file, MB", "KL from the original (log scale)"
        plot = Plot(Scale.around(sizes), Scale.around(kls, log=True), titles, legend=legend)
        points = [(plot.x(size), plot.y(kl)) for size, kl in zip(sizes, kls, strict=True)]
        plot.line(points[: len(self.timed)], "trend s0")
        plot.parts += [mark(x, y, int(n >= len(self.timed))) for n, (x, y) in enumerate(points)]
        return str(plot.svg("KL against the size of the file", str(asset("chart.css"))))
