"""The rows that may be ranked against each other, and the measure that ranks them."""

import math
from dataclasses import dataclass, field

from orchestrator.methods import BASE, code_width
from orchestrator.query.goals import SearchPick
from orchestrator.query.labels import bits_text
from orchestrator.query.reliability import is_finite
from orchestrator.query.sizes import has_file_size, shipped_size
from orchestrator.query.tables import Table, by_dataset, current_rows
from orchestrator.store.reader import Row


@dataclass(frozen=True)
class Metric:
    """A measure of quality."""

    column: str
    label: str
    limit: str
    """The field of a goal that limits it."""
    sign: int = 1
    """This is -1 where a higher score is better."""

    def loss(self, row: Row) -> float:
        """Returns the row's score, signed so that lower is better."""
        return float(self.sign * row[self.column])

    @property
    def superlative(self) -> str:
        return f"{'lowest' if self.sign > 0 else 'highest'} {self.label}"


KL = Metric("kl_divergence", "KL", "max_kl")
WER = Metric("wer", "WER", "max_wer")
ACCURACY = Metric("accuracy", "accuracy", "min_accuracy", -1)


@dataclass
class Ranking:
    """The trials of one checkpoint on the same data under the same protocol."""

    model: str
    dataset: str
    tables: list[Table]
    """There is one table, unless several imported files agree on their base row."""
    metric: Metric
    base: Row | None
    rows: list[Row]
    """The quantized rows that are `ok`, best first."""
    elsewhere: list["Ranking"] = field(default_factory=list, repr=False)
    """The model's rankings under its other settings, newest first, for a question that this one cannot answer."""

    @property
    def imported(self) -> bool:
        return self.tables[0].imported_from is not None

    @property
    def size_label(self) -> str:
        if self.imported:
            return "peak memory"
        return "file size" if any(map(has_file_size, self.rows)) else "model size"

    @property
    def original_size(self) -> float | None:
        """The checkpoint as it was downloaded, if any row recorded it."""
        return next(filter(None, (row["original_size_mb"] for row in [*self.rows, self.base] if row)), None)

    @property
    def searches(self) -> list[SearchPick]:
        """What searches with a goal picked among the ranked rows, newest first."""
        return [each for each in self.tables[0].searches if any(each.row is row for row in self.rows)]

    def size(self, row: Row) -> float:
        """Imported tables do not give the model's size, so their allocated memory stands in."""
        return float((row["peak_mem_alloc_mb"] if self.imported else shipped_size(row)) or math.inf)

    def remarks(self, row: Row) -> list[str]:
        return [remark for table in self.tables for remark in table.remarks(row)]

    def flags(self, row: Row) -> list[str]:
        """What a sweep's last night found wrong with the trial."""
        return [flag for table in self.tables for flag in table.flags.get(row["trial_key"], ())]

    def sort(self) -> None:
        self.rows.sort(key=lambda row: (self.metric.loss(row), self.size(row), row["trial_key"]))


def stored_bits(row: Row) -> float:
    """Bits per weight with the parameters counted, or the code width where that is all that is known."""
    return float(row["bits_per_weight"] or row["bits"] or math.inf)


def width_of(row: Row) -> int | None:
    """The width under which a row is compared with others: the whole part of its stored bits, as they are shown."""
    if row["bits_per_weight"]:
        return int(float(bits_text(row)))
    return row["bits"] if row["imported_from"] else code_width(row)


def rankings_of(table: Table) -> list[Ranking]:
    """Returns a ranking for each dataset in the table."""
    rankings = []
    for (model, dataset), rows in by_dataset(table.rows).items():
        metric = _metric(rows)
        ok = [row for row in current_rows(rows) if row["status"] == "ok" and is_finite(row[metric.column])]
        base = next((row for row in ok if row["method"] == BASE), None)
        ranking = Ranking(model, dataset, [table], metric, base, [row for row in ok if row["method"] != BASE])
        ranking.sort()
        rankings.append(ranking)
    return rankings


def join_imported(rankings: list[Ranking]) -> list[Ranking]:
    """Joins imported files whose base rows have the same scores: they used one model, text and protocol."""
    joined: dict[object, Ranking] = {}
    for ranking in rankings:
        key: object = id(ranking)
        if ranking.imported and ranking.base:
            # Six digits are what a markdown table keeps.
            scores = [f"{ranking.base[column]:g}" for column in ("accuracy", "perplexity", "wer")]
            key = (ranking.model, ranking.dataset, *scores)
        if (first := joined.setdefault(key, ranking)) is not ranking:
            first.tables += ranking.tables
            first.rows += ranking.rows
            first.sort()
    return list(joined.values())


def _metric(rows: list[Row]) -> Metric:
    if rows[0]["imported_from"]:
        speech = any(row["wer"] for row in rows) and not any(row["accuracy"] for row in rows)
        return WER if speech else ACCURACY
    return WER if any(row["wer"] is not None for row in rows) else KL
