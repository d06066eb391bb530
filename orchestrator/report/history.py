"""How a few trials' quality, memory and time moved over the nights."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.compute as pc
from markupsafe import Markup

from orchestrator.query.labels import number, trial_name
from orchestrator.query.rankings import WER, Ranking
from orchestrator.query.reliability import timed_alike
from orchestrator.report.svg import Plot, Scale, mark
from orchestrator.store.logits import LOGITS_COLUMNS, ROUNDED_LOGITS
from orchestrator.store.order import in_order, turn_of
from orchestrator.store.reader import Row
from orchestrator.store.schema import MEASURED

_FIGURES = ("perplexity", "wer", "peak_mem_alloc_mb", "time_ms")
HISTORY_COLUMNS = ("sweep", "imported_from", "dataset_fingerprint", "cuda_graphs", *LOGITS_COLUMNS, *_FIGURES)
_MOST_LINES = 5
_MOST_MARKS = 40  # a longer line is drawn without marks, though its corners can still be identified
_DAY = 86400


@dataclass(frozen=True)
class History:
    runs: int
    legend: list[tuple[str, int]]
    charts: list[tuple[str, Markup]]


def measurements_of(index: pa.Table, models: Collection[str]) -> pa.Table:
    """Every measurement of these models, oldest first, from an index with the `HISTORY_COLUMNS`."""
    wanted = pc.field("model").isin(pa.array(models, pa.string())) & pc.field("imported_from").is_null()
    return in_order(index.filter(wanted & (pc.field("status") != "pruned")))


def history(ranking: Ranking, picked: Row | None, past: pa.Table, alarmed: Collection[str]) -> History | None:
    """Charts the base row, the pick, the trials with an alarm and those that moved most. It needs two runs or more."""
    shown = {row["trial_key"]: row for row in ranking.tables[0].rows if row["dataset"] == ranking.dataset}
    text = max(shown.values(), key=turn_of)["dataset_fingerprint"]
    past = past.filter(pc.field("trial_key").isin(list(shown)))
    rounded = ROUNDED_LOGITS | ~pc.field("status").isin(MEASURED)
    past = past.filter(rounded if ranking.tables[0].rounded_logits else ~ROUNDED_LOGITS)
    if text is not None:  # scores on other text are no history of these
        past = past.filter(pc.field("dataset_fingerprint") == text)
    quality = "wer" if ranking.metric is WER else "perplexity"
    ranges = past.group_by("trial_key").aggregate([(quality, "min"), (quality, "max"), ("run_id", "count")])
    moved = {
        row["trial_key"]: (row[f"{quality}_max"] or 0) / (row[f"{quality}_min"] or math.inf)
        for row in ranges.to_pylist()
        if row["run_id_count"] > 1
    }
    movers = sorted(
        (key for key in moved if shown[key]["status"] == "ok"), key=lambda key: (-moved[key], key)
    )
    wanted = [row["trial_key"] for row in (ranking.base, picked) if row] + sorted(alarmed) + movers
    keys = [key for key in dict.fromkeys(wanted) if key in moved][:_MOST_LINES]
    if not keys:
        return None
    lines: dict[str, list[Row]] = defaultdict(list)
    for row in past.filter(pc.field("trial_key").isin(keys)).to_pylist():
        lines[row["trial_key"]].append(row)
    named = [(trial_name(shown[key]), lines[key]) for key in keys]
    panels = (
        ("WER" if quality == "wer" else "Perplexity", quality),
        ("Peak memory", _FIGURES[2]),
        ("Decoding step", _FIGURES[3]),
    )
    return History(
        len(past["run_id"].unique()),
        [(name, index) for index, (name, _) in enumerate(named)],
        [(title, _chart(title, column, named)) for title, column in panels],
    )


def _broken(row: Row, column: str) -> bool:
    return row["status"] != "ok" or not math.isfinite(row[column] or 0)


def _chart(title: str, column: str, lines: list[tuple[str, list[Row]]]) -> Markup:
    points = []
    for _, rows in lines:
        ok = [row for row in rows if not _broken(row, column) and row[column] is not None]
        if column == "time_ms":
            ok = [row for row in ok if timed_alike(row, ok[-1])]
        first = ok[0][column] if ok else 0
        if column == "wer":
            points.append([(row, row[column] - first) for row in ok])
        else:
            points.append([(row, row[column] / first - 1) for row in ok if first])
    x = Scale.around((row["created_at"].timestamp() for _, rows in lines for row in rows), least=180)
    days = (x.high - x.low) / _DAY
    pattern = "%H:%M" if days < 2 else "%b %d" if days < 500 else "%b %Y"
    x.label = lambda seconds: datetime.fromtimestamp(seconds, UTC).strftime(pattern)
    x.unit, x.steps = (
        (60, (1, 2, 5, 15, 30, 60, 180, 360, 720))
        if days < 2
        else (_DAY, (1, 2, 7, 14, 30, 61, 91, 183, 365))
    )
    y = Scale.around((change for line in points for _, change in line), least=0.02)
    y.label = lambda change: (
        "0" if not change else f"{change:+.3g}" if column == "wer" else f"{100 * change:+.4g}%"
    )
    broken = [(name, row) for name, rows in lines for row in rows if _broken(row, column)]
    plot = Plot(x, y, ("", ""), (360, 210), band="above" if broken else None)
    for index, ((name, rows), line) in enumerate(zip(lines, points, strict=True)):
        places = [(plot.x(row["created_at"].timestamp()), plot.y(change)) for row, change in line]
        tips = [f"{row['created_at']:%Y-%m-%d %H:%M} UTC: {number(row[column], 6)}" for row, _ in line]
        key = rows[0]["trial_key"]
        plot.line(places, f"trend s{index}", data_name=name, data_tips="\n".join(tips), data_key=key)
        plot.parts += [mark(*place, index) for place in places[0 if len(line) <= _MOST_MARKS else -1 :]]
    for name, row in broken:
        what = row["status"] if row["status"] != "ok" else "not finite"
        tip = f"{name}\n{row['created_at']:%Y-%m-%d %H:%M} UTC: {what}"
        place = plot.x(row["created_at"].timestamp()), plot.band
        plot.parts.append(mark(*place, None, data_tip=tip, data_key=row["trial_key"]))
    return plot.svg(f"{title} over time, as the change since the first measurement")
