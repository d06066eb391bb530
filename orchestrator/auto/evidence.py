"""The evidence for a pick: the same table and sentences for the terminal and for the model card."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from orchestrator.auto.candidates import Entry
from orchestrator.auto.llama_bench import GENERATED_TOKENS, PROMPT_TOKENS, Speed
from orchestrator.auto.proposal import Proposal
from orchestrator.methods import BASE
from orchestrator.store.manifest import Pick
from orchestrator.store.reader import Row
from orchestrator.text import count
from quant.config import MethodConfig

LEFT_COLUMNS = 2


@dataclass
class Evidence:
    """The rows that `auto` shows. The first finalist is the pick."""

    proposal: Proposal
    pick: Pick
    finalists: list[Row]
    usual: Row | None
    trade_off: list[Row]
    base: Row | None
    speeds: dict[str, Speed] = field(default_factory=dict)
    """The keys are the trials' ids."""

    @classmethod
    def of(cls, proposal: Proposal, pick: Pick, rows: Sequence[Row]) -> Self:
        """Finds the rows among those of the run."""
        by_id = {row["trial_id"]: row for row in rows}
        working = [row for row in rows if row["status"] == "ok"]

        def row_of(entry: Entry) -> Row | None:
            config = MethodConfig(**entry)
            same = (
                row
                for row in working
                if (row["method"], row["params"]) == (config.label, config.params_label)
            )
            return next((row for row in same if config.bits in (None, row["bits"])), None)

        usual = proposal.candidates.usual
        return cls(
            proposal,
            pick,
            [by_id[finalist.trial_id] for finalist in pick.finalists],
            usual and row_of(usual),  # type: ignore[arg-type]
            [row for row in map(row_of, proposal.candidates.trade_off) if row],
            next((row for row in working if row["method"] == BASE), None),
        )

    @property
    def timed(self) -> list[Row]:
        """The finalists and the usual choice, each once and with the pick first."""
        rows = [row for row in (*self.finalists, self.usual) if row and row["status"] == "ok"]
        return list({row["trial_id"]: row for row in rows}.values())

    def table(self) -> tuple[list[str], list[list[str]]]:
        """The headings and the cells. A column without any figure is left out."""
        roles = ["pick" if self.pick.met else "closest", *["finalist"] * (len(self.finalists) - 1)]
        shown = list(zip(roles, self.finalists, strict=True))
        shown += [("usual", self.usual)] if self.usual else []
        size = self.finalists[0]["file_size_mb"]
        shown += [("smaller" if row["file_size_mb"] < size else "larger", row) for row in self.trade_off]
        shown += [("original", self.base)] if self.base else []
        lines = [self._cells(role, row) for role, row in shown]
        headings = [name for name in lines[0] if any(line[name] for line in lines)]
        return headings, [[line[name] for name in headings] for line in lines]

    def _cells(self, role: str, row: Row) -> Mapping[str, str]:
        finalist = next((each for each in self.pick.finalists if each.trial_id == row["trial_id"]), None)
        speed = self.speeds.get(row["trial_id"])
        figures = {
            "file MB": (row["file_size_mb"], ",.1f"),
            "test KL": (row["kl_divergence"], ".4g"),
            "validation KL": (finalist and finalist.kl, ".4g"),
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

    def sentences(self) -> list[str]:
        """What the table means, and what it cannot tell."""
        pick, goal = self.finalists[0], self.proposal.candidates.goal
        first = self.pick.finalists[0]
        found = [
            f"Of {count(self.pick.candidates, 'candidate')} for {goal}, the forecast left {self.pick.raced} to "
            f"race. The choice was made on {count(first.windows, 'validation window')} of "
            f"{pick['dataset']}; the {pick['eval_tokens']:,} test tokens only report."
        ]
        if self.usual and self.usual["kl_divergence"] and self.usual is not pick:
            found.append(
                f"It has {pick['kl_divergence'] / self.usual['kl_divergence']:.2f} times the KL of "
                f"{self.proposal.candidates.usual_name}, at {pick['file_size_mb'] / self.usual['file_size_mb']:.2f} "
                "times its size."
            )
        if self.usual and goal.runtime == "llama.cpp":
            found.append(
                "The usual row has llama.cpp's types with our rounding, and is not llama-quantize's file."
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
            found.append(
                f"llama-bench timed {PROMPT_TOKENS} tokens of prompt and {GENERATED_TOKENS} of output, "
                f"on {speed.device}."
            )
        return found
