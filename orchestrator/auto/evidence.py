"""The evidence for a pick: the same table and sentences for the terminal and for the model card."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from orchestrator.auto.behaviour import replies_sentences, replies_table
from orchestrator.auto.candidates import Entry
from orchestrator.auto.proposal import Proposal
from orchestrator.auto.request import describe_memory
from orchestrator.choice.paired import kl_ratio
from orchestrator.methods import BASE
from orchestrator.query.labels import size_text
from orchestrator.store.manifest import Pick
from orchestrator.store.reader import Row
from orchestrator.text import count
from quant.config import MethodConfig
from quant.config.measurement import KindKl
from quant.data.mixed import OWN
from quant.data.prompts import UNSEEN
from quant.targets.base import Speed, read_runs_on
from quant.targets.registry import CONTAINERS, RUNTIMES

LEFT_COLUMNS = 2
Table = tuple[list[str], list[list[str]]]
"""The headings and the cells."""


def _kinds(row: Row) -> dict[str, KindKl]:
    return {each["kind"]: each for each in row.get("kl_by_kind") or []}


def with_error(kl: float, stderr: float | None) -> str:
    """The KL with three figures, and its standard error to the same place."""
    places = max(0, 2 - math.floor(math.log10(max(kl, 1e-9))))
    return f"{kl:.{places}f}" + ("" if stderr is None else f" ± {stderr:.{places}f}")


def filled(lines: Sequence[Mapping[str, str]]) -> Table:
    """A table of cells by their headings. A column without any figure is left out."""
    names = enumerate(lines[0])
    headings = [name for n, name in names if n < LEFT_COLUMNS or any(line[name] for line in lines)]
    return headings, [[line[name] for name in headings] for line in lines]


def kv_cache_of(row: Row) -> str:
    return json.loads(row["settings"])["method"].get("kv_cache", "none")


@dataclass
class Evidence:
    """The rows that `auto` shows. The first finalist is the pick."""

    proposal: Proposal
    pick: Pick
    finalists: list[Row]
    usual: Row | None
    trade_off: list[Row]
    base: Row | None
    foreseen: list[Row] = field(default_factory=list)
    """The pruned rows of the trade-off, where it was only forecast."""
    speeds: dict[str, Speed] = field(default_factory=dict)
    """The keys are the trials' ids."""
    raced: list[Row] = field(default_factory=list)
    """Where the candidates differ in how they are served, the pruned rows of those that raced."""

    @classmethod
    def of(cls, proposal: Proposal, pick: Pick, rows: Sequence[Row]) -> Self:
        """Finds the rows among those of the run."""
        by_id = {row["trial_id"]: row for row in rows}
        working = [row for row in rows if row["status"] == "ok"]

        def row_of(entry: Entry, among: Sequence[Row] = working) -> Row | None:
            config = MethodConfig(**entry)
            same = (
                row for row in among if (row["method"], row["params"]) == (config.label, config.params_label)
            )
            return next((row for row in same if config.bits in (None, row["bits"])), None)

        usual, pruned = proposal.candidates.usual, [row for row in rows if row["status"] == "pruned"]
        found = cls(
            proposal,
            pick,
            [by_id[finalist.trial_id] for finalist in pick.finalists],
            usual and row_of(usual),  # type: ignore[arg-type]
            [row for row in map(row_of, proposal.candidates.trade_off) if row],
            next((row for row in working if row["method"] == BASE), None),
            [row for entry in proposal.candidates.trade_off if (row := row_of(entry, pruned))],
        )
        if proposal.candidates.rules:
            known = ({**row, **json.loads(row["evidence"])} for row in pruned)
            found.raced = sorted((row for row in known if row.get("kl")), key=lambda row: row["kl"])
        return found

    @property
    def members(self) -> list[Self]:
        """As a `Family` has them."""
        return [self]

    @property
    def timed(self) -> list[Row]:
        """The finalists and the usual choice, each once and with the pick first."""
        rows = [row for row in (*self.finalists, self.usual) if row and row["status"] == "ok"]
        return list({row["trial_id"]: row for row in rows}.values())

    @property
    def _shown(self) -> list[tuple[str, Row]]:
        roles = ["pick" if self.pick.met else "closest", *["finalist"] * (len(self.finalists) - 1)]
        shown = list(zip(roles, self.finalists, strict=True))
        shown += [("usual", self.usual)] if self.usual else []
        size = self.finalists[0]["file_size_mb"]
        return shown + [
            ("smaller" if row["file_size_mb"] < size else "larger", row) for row in self.trade_off
        ]

    def tables(self) -> list[Table]:
        """The rows side by side, and their KL on each kind of text if there are several."""
        return [self.table(), *filter(None, [self._kinds_table(), replies_table(self._shown)])]

    def table(self) -> Table:
        shown = self._shown + [("raced", row) for row in self.raced]
        shown += [("original", self.base)] if self.base else []
        return filled([self._cells(role, row) for role, row in shown])

    def _kinds_table(self) -> Table | None:
        shown = [(role, kinds) for role, row in self._shown if (kinds := _kinds(row))]
        if not (own := _kinds(self.finalists[0])):
            return None
        origins = dict.fromkeys(UNSEEN, "unseen kind") | {OWN: self.finalists[0]["dataset"]}
        cells = [
            [
                kind,
                origins.get(kind, ""),
                *(with_error(of[kind]["kl"], of[kind]["stderr"]) for _, of in shown),
            ]
            for kind in own
        ]
        return ["test KL on", "", *(role for role, _ in shown)], cells

    def _cells(self, role: str, row: Row) -> Mapping[str, str]:
        finalist = next((each for each in self.pick.finalists if each.trial_id == row["trial_id"]), None)
        speed = self.speeds.get(row["trial_id"])
        figures = {
            "file MB": (row["file_size_mb"] and size_text(row["file_size_mb"]), ""),
            "test KL": (row["kl_divergence"], ".4g"),
            "validation KL": (finalist.kl if finalist else row.get("kl"), ".4g"),
            "perplexity": (row["perplexity"], ".3f"),
            "prompt tok/s": (speed and speed.prompt, ",.0f"),
            "output tok/s": (speed and speed.generation, ",.1f"),
        }
        width = (bits := json.loads(row["settings"])["method"].get("bits")) and f"{bits}-bit"
        settings = "" if row["method"] == BASE else row["params"]
        cells = {"": role, "trial": " ".join(filter(None, [row["method"], settings, width]))}
        return cells | {
            name: "" if value is None else format(value, style) for name, (value, style) in figures.items()
        }

    def _against_the_usual(self) -> list[str]:
        """Claims a gain or a loss only where the paired 95% interval shows one, and names each kind that is worse."""
        pick, usual, name = self.finalists[0], self.usual, self.proposal.candidates.usual_name
        if usual is None:
            return [f"There is no row of {name} to compare it with."]
        found = []
        if usual is pick:
            found.append(f"No candidate did better than {name} on the validation windows.")
        elif ratio := kl_ratio(pick, usual):
            low, high = ratio.interval
            interval = f"{max(low, 0):.2f} to {high:.2f} at 95% confidence"
            size = f"at {pick['file_size_mb'] / usual['file_size_mb']:.2f} times its size"
            found.append(
                f"The test text cannot tell its KL from that of {name}, {size}: their ratio is {interval}."
                if low <= 1 <= high
                else f"It has {ratio.mean:.2f} times the KL of {name} ({interval}), {size}."
            )
        theirs = _kinds(usual)
        worse = [
            f"{kind} ({each['kl']:.3g} against {theirs[kind]['kl']:.3g})"
            for kind, each in _kinds(pick).items()
            if kind in theirs and each["kl"] > theirs[kind]["kl"]
        ]
        if worse:
            found.append(f"Warning: its KL is higher than that of {name} on {', '.join(worse)}.")
        container = CONTAINERS[RUNTIMES[self.proposal.candidates.goal.runtime].container]
        return [*found, container.origins[usual["method"]]]

    def _served(self) -> list[str]:
        """What the memory is made of, and what the choice of the fastest rests on."""
        pick, candidates, found = self.finalists[0], self.proposal.candidates, []
        if (memory := candidates.memory) and self.pick.met:
            size, cache = pick["file_size_mb"] * 1e6, kv_cache_of(pick)
            total, *parts = map(
                describe_memory, (memory.total(size, cache), size, memory.caches[cache], memory.buffers or 0)
            )
            options = dict.fromkeys(
                [*read_runs_on(pick["runs_on"])[candidates.goal.runtime].options, *memory.options]
            )
            found.append(
                f"Serving {memory.context:,} tokens takes at most {total}: {parts[0]} for the file, {parts[1]} for a "
                f"{'16-bit' if cache == 'none' else cache} KV cache and {parts[2]} for buffers. "
                f"That holds with {' '.join(options)}."
            )
        if candidates.goal.fastest:
            found.append(
                "The choice follows from rules, and was not timed: of the schemes that this GPU multiplies in 8 or 4 "
                "bits, the narrowest that is good enough wins, and then the one with an FP8 cache. Weights alone in "
                "4 bits may be faster for a single user."
            )
        if candidates.rules and kv_cache_of(pick) != "none":
            found.append(
                f"Its KL includes the rounding of the cache, in windows of {self.proposal.effort.window:,} tokens. "
                "That can grow in a longer context."
            )
        return found

    def tuning(self, whose: str = "its") -> list[str]:
        """What tuning gained, if the pick's was tried."""
        first = self.pick.finalists[0]
        before, after = first.untuned_kl, first.tuned_kl
        if before is None or after is None:
            return []
        measure = f"{whose} KL on the validation windows"
        if after >= before:
            return [f"Tuning did not lower {measure}: {after:.4g} with it, and {before:.4g} without."]
        verb = "lowered" if first.kl == after else "would have lowered"
        return [f"Tuning {verb} {measure} by {1 - after / before:.1%}, from {before:.4g} to {after:.4g}."]

    def sentences(self) -> list[str]:
        """What the table means, and what it cannot tell."""
        pick, goal = self.finalists[0], self.proposal.candidates.goal
        first = self.pick.finalists[0]
        found = [
            f"Of {count(self.pick.candidates, 'candidate')} for {self.proposal.candidates.aim}, the forecast left "
            f"{self.pick.raced} to race. The choice was made on {count(first.windows, 'validation window')} of "
            f"{pick['dataset']}; the {pick['eval_tokens']:,} test tokens only report."
        ]
        found += self.tuning() + self._served() + self._against_the_usual()
        forecasts = [
            f"{facts['forecast_kl'] / first.forecast:.2g} times its KL at {size_text(facts['file_size_mb'])} MB"
            for facts in (json.loads(row["evidence"]) for row in self.foreseen)
            if first.forecast and facts.get("forecast_kl")
        ]
        if forecasts:
            found.append(f"The forecast for other sizes is about {', and '.join(forecasts)}.")
        if _kinds(pick):
            found.append(
                "The model wrote the mixed text itself, and calibration saw text like it, so expect other figures "
                "on text by people. Each ± is one standard error."
            )
        if goal.max_kl is not None:
            found.append(
                f"At 90% confidence, its KL on the validation text is below {first.upper_bound:.4g}."
            )
            if self.pick.met and pick["kl_divergence"] > goal.max_kl:
                found.append(
                    f"Its KL on the test text is over the limit of {goal.max_kl:.12g}, so ask for a lower one if "
                    "the limit must hold on other text too."
                )
        if pick["kl_noise"] and pick["kl_divergence"] < pick["kl_noise"]:
            found.append(f"Its KL is below the {pick['kl_noise']:.2g} that {pick['dtype']} causes by itself.")
        if speed := next(iter(self.speeds.values()), None):
            found.append(speed.protocol)
        return found + replies_sentences(pick, self.usual, self.proposal.candidates.usual_name)
