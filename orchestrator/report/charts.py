"""Quality against size, quality against bits, and KL against position."""

import math
from collections.abc import Iterable
from typing import Literal

import numpy as np
from markupsafe import Markup

from orchestrator.choice.paired import Difference, difference, standard_error
from orchestrator.methods import code_width, method_name
from orchestrator.query.labels import bits_text, number, size_text, trial_name
from orchestrator.query.rankings import KL, Ranking, stored_bits
from orchestrator.query.tradeoffs import pareto_front
from orchestrator.report.details import context_range, positions_of
from orchestrator.report.svg import COLOURS, WIDE, Plot, Scale, fitted, mark, tag, text_width
from orchestrator.store.reader import Row
from quant.config.catalog import BUILT_IN

# A method has the same colour and shape in every report.
_SERIES = ("comb", "woq", "ao_woq", "comb, calibrated", "woq, calibrated", "gptq", "awq", "hqq", "nf4", "fp8")
_MOST_LINES = 6


def size_chart(
    ranking: Ranking, picked: Row, style: str = "", size: tuple[int, int] = WIDE, others: Iterable[Row] = ()
) -> Markup:
    """Every ranked trial, the Pareto front and the pick. Collapsed trials lie in a band past the worst of them.

    The page can move the pick's ring to any of the `others`.
    """
    rows = [row for row in ranking.rows if math.isfinite(ranking.size(row))]
    collapsed = [row for row in _collapsed(ranking) if math.isfinite(ranking.size(row))]
    series, column = _series(ranking), ranking.metric.column
    sizes = [ranking.size(row) for row in rows + collapsed] or [1.0]
    x = Scale.around(sizes, log=max(sizes) > 5 * min(sizes))
    x.label = "{:,.6g}".format
    legend: list[tuple[str, int | None]] = [*series.items(), *([("collapsed", None)] if collapsed else [])]
    y = _quality_scale(ranking, [row[column] for row in rows])
    titles = (f"{ranking.size_label}, MB{' (log scale)' if x.log else ''}", _quality_title(ranking, y))
    bad_end: Literal["above", "below"] = "above" if ranking.metric.sign > 0 else "below"
    plot = Plot(x, y, titles, size, legend, bad_end if collapsed else None)
    _base_line(plot, ranking)
    for row in collapsed:
        tip = f"{trial_name(row)}\ncollapsed: {row['error'] or f'its {ranking.metric.label} is not finite'}"
        plot.parts.append(
            mark(plot.x(ranking.size(row)), plot.band, None, data_tip=tip, data_key=row["trial_key"])
        )

    front = pareto_front(ranking)
    corners = [(plot.x(ranking.size(row)), plot.y(row[column])) for row in front]
    ends = [x for x, _ in corners[1:]] + [plot.right]
    plot.line(
        [point for (x, y), end in zip(corners, ends, strict=False) for point in ((x, y), (end, y))], "front"
    )
    # A label goes under the points, so that it hides none.
    for key, row in {row["trial_key"]: row for row in [*others, picked]}.items():
        if math.isfinite(ranking.size(row)):
            kind = "call-out picked" if row is picked else "call-out"
            plot.parts.append(tag("g", _call_out(plot, ranking, row), class_=kind, data_trial=key))
    on_front = {row["trial_key"] for row in front}
    rows.reverse()  # what is drawn last lies on top
    crowd = {row["trial_key"] for row in rows if row["function"] and not row["calibration"]}
    for row in sorted(rows, key=lambda row: (row["trial_key"] in on_front, row["trial_key"] not in crowd)):
        kind = "" if row["trial_key"] in on_front else "faint"
        plot.parts.append(_point(ranking, row, plot.x(ranking.size(row)), plot.y(row[column]), series, kind))
    return plot.svg(f"{ranking.metric.label} against {ranking.size_label}, with the Pareto front", style)


def _collapsed(ranking: Ranking) -> list[Row]:
    """The measured rows whose score means nothing, whatever number it is."""
    return [
        row
        for row in ranking.tables[0].rows
        if (row["model"], row["dataset"]) == (ranking.model, ranking.dataset)
        and (row["status"] == "collapsed" or not math.isfinite(row[ranking.metric.column] or 0))
    ]


def bits_chart(ranking: Ranking, size: tuple[int, int] = WIDE) -> Markup:
    """Each kind of method's best trial at each code width, with its 95% interval."""
    series, column = _series(ranking), ranking.metric.column
    best: dict[tuple[str, object], Row] = {}
    for row in ranking.rows:
        if math.isfinite(stored_bits(row)):
            best.setdefault((series_name(row), _place(row)), row)
    intervals = {key: _interval(ranking, row) for key, row in best.items()}
    ends = [end for interval in intervals.values() for end in interval or () if end > 0]
    y = _quality_scale(ranking, [row[column] for row in best.values()] + ends)
    plot = Plot(
        Scale.around(map(stored_bits, best.values()), least=1),
        y,
        ("code width, bits" if ranking.imported else "stored bits per weight", _quality_title(ranking, y)),
        size,
        list(series.items()),
    )
    _base_line(plot, ranking)
    for label, index in series.items():
        rows = sorted((row for (name, _), row in best.items() if name == label), key=stored_bits)
        style = f"s{index % COLOURS}"
        plot.line([(plot.x(stored_bits(row)), plot.y(row[column])) for row in rows], f"trend {style}")
        for row in rows:
            x = plot.x(stored_bits(row))
            if interval := intervals[label, _place(row)]:
                low, high = map(plot.y, interval)
                caps = [(x - 4, low), (x + 4, low), (x, low), (x, high), (x - 4, high), (x + 4, high)]
                plot.line(caps, f"error {style}")
            plot.parts.append(_point(ranking, row, x, plot.y(row[column]), series))
    return plot.svg(f"{ranking.metric.label} against bits per weight")


def _place(row: Row) -> object:
    """Trials of one width share a point. A mix of types has no width, so each has its own."""
    return code_width(row) or row["params"]


def position_chart(ranking: Ranking, picked: Row, size: tuple[int, int] = WIDE) -> Markup | None:
    """KL against the length of the context, for the pick, the trials whose KL grows most, and the Pareto front."""
    known = {row["trial_key"]: found for row in ranking.rows if (found := _finite_positions(row))}
    if not known:
        return None

    def growth(row: Row) -> float:
        own = known[row["trial_key"]]  # the first ranges hold few tokens, and are noisy
        return own[-1][1] / (own[len(own) // 2][1] or math.inf)

    steepest = sorted((row for row in ranking.rows if row["trial_key"] in known), key=growth, reverse=True)
    front = sorted(pareto_front(ranking), key=lambda row: abs(ranking.size(row) - ranking.size(picked)))
    wanted = {row["trial_key"]: row for row in [picked, *steepest[:2], *front, *ranking.rows]}
    rows = [row for key, row in wanted.items() if key in known][:_MOST_LINES]
    points = [point for row in rows for point in known[row["trial_key"]]]
    x = Scale.around((index for index, _ in points), least=1)
    x.label, x.unit, x.steps = lambda index: f"{2 ** round(index):,}", 1, (1, 2, 4)
    y = Scale.around((kl for _, kl in points), log=True)
    titles = ("tokens of context, up to twice as many", _quality_title(ranking, y))
    plot = Plot(x, y, titles, size, [(trial_name(row), series) for series, row in enumerate(rows)])
    for series, row in enumerate(rows):
        own = known[row["trial_key"]]
        plot.line([(plot.x(index), plot.y(kl)) for index, kl in own], f"trend s{series}")
        for index, kl in own:
            tip = f"{trial_name(row)}\nKL {number(kl, 3)} at a context of {context_range(index)}"
            plot.parts.append(
                mark(plot.x(index), plot.y(kl), series, data_tip=tip, data_key=row["trial_key"])
            )
    return plot.svg("KL against the length of the context")


def _finite_positions(row: Row) -> list[tuple[int, float]]:
    return [(index, kl) for index, kl in positions_of(row) if math.isfinite(kl)]


def _interval(ranking: Ranking, row: Row) -> tuple[float, float] | None:
    score = row[ranking.metric.column]
    if ranking.metric is KL:  # each window's KL is already a difference from base
        windows = row["window_kl"] or []
        if len(windows) < 2 or not np.isfinite(windows).all():
            return None
        return Difference(score, standard_error(windows), len(windows)).interval
    gap = ranking.base and difference(ranking.metric.column, row, ranking.base)
    return Difference(score, gap.stderr, gap.pairs).interval if gap else None


def series_name(row: Row) -> str:
    """Returns the row's method, marked as calibrated where the method also runs without calibration."""
    name = method_name(row)
    optional = name in BUILT_IN and not BUILT_IN[name].calibrated
    return f"{name}, calibrated" if row["calibration"] and optional else name


def _series(ranking: Ranking) -> dict[str, int]:
    present = {series_name(row) for row in ranking.rows}
    series = {label: index for index, label in enumerate(_SERIES) if label in present}
    for label in sorted(present - series.keys()):
        series[label] = next(index for index in range(len(present) + 1) if index not in series.values())
    return series


def _quality_scale(ranking: Ranking, values: list[float]) -> Scale:
    if ranking.metric is KL:
        return Scale.around(values, log=True)
    return Scale.around([*values, *([ranking.base[ranking.metric.column]] if ranking.base else [])])


def _quality_title(ranking: Ranking, scale: Scale) -> str:
    better = "lower" if ranking.metric.sign > 0 else "higher"
    return f"{ranking.metric.label}{', log scale' if scale.log else ''} ({better} is better)"


def _base_line(plot: Plot, ranking: Ranking) -> None:
    if ranking.base and ranking.metric is not KL:
        y = plot.y(ranking.base[ranking.metric.column])
        plot.line([(plot.left, y), (plot.right, y)], "base")
        plot.text(plot.left + 4, y - 5, "base", "tick halo")


def _point(ranking: Ranking, row: Row, x: float, y: float, series: dict[str, int], kind: str = "") -> Markup:
    score = f"{ranking.metric.label} {number(row[ranking.metric.column])}"
    tip = f"{trial_name(row)}\n{score} · {size_text(ranking.size(row))} MB · {bits_text(row)} bits"
    if ranking.flags(row):
        tip, kind = f"{tip}\nflagged by the last nightly run", f"{kind} flagged"
    return mark(x, y, series[series_name(row)], kind, data_tip=tip, data_key=row["trial_key"])


def _call_out(plot: Plot, ranking: Ranking, row: Row) -> Markup:
    """A ring around a pick. Its label goes on the empty side of the front if there is room."""
    x, y, sign = plot.x(ranking.size(row)), plot.y(row[ranking.metric.column]), ranking.metric.sign
    label = fitted(trial_name(row), min(plot.right - plot.left, 290) - 10)
    width = text_width(label)
    if x - 16 - width > plot.left:
        place: dict[str, object] = {"x": x - 16, "y": y + 4 + 6 * sign, "text_anchor": "end"}
    else:
        fits_below = y + 26 < plot.bottom if sign > 0 else y - 22 < plot.top
        start = max(min(x - width / 2, plot.right - width), plot.left + 4)
        place = {"x": start, "y": y + 25 if fits_below else y - 16}
    return tag("circle", cx=x, cy=y, r=10, class_="ring") + tag("text", label, class_="pick halo", **place)
