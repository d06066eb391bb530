"""Quality against size, and quality against bits."""

import math

import numpy as np
from markupsafe import Markup

from orchestrator.query.labels import number, trial_name
from orchestrator.query.paired import Difference, difference
from orchestrator.query.rankings import KL, Board, stored_bits
from orchestrator.query.tradeoffs import pareto_front
from orchestrator.report.svg import COLOURS, Plot, Scale, mark, tag
from orchestrator.store.reader import Row

# A method has the same colour and shape in every report.
_FAMILIES = (
    "comb",
    "woq",
    "ao_woq",
    "comb, calibrated",
    "woq, calibrated",
    "gptq",
    "awq",
    "hqq",
    "nf4",
    "fp8",
)


def size_chart(board: Board, picked: Row, style: str = "") -> Markup:
    """Every ranked trial, the Pareto front and the pick. Collapsed trials lie in a band above them."""
    rows = [row for row in board.rows if math.isfinite(board.size(row))]
    collapsed = [
        row
        for row in board.tables[0].rows
        if (row["status"], row["model"], row["dataset"]) == ("collapsed", board.model, board.dataset)
        and math.isfinite(board.size(row))
    ]
    series, column = _series(board), board.metric.column
    sizes = [board.size(row) for row in rows + collapsed] or [1.0]
    x = Scale.around(sizes, log=max(sizes) > 5 * min(sizes))
    x.label = "{:,.6g}".format
    legend: list[tuple[str, int | None]] = [*series.items(), *([("collapsed", None)] if collapsed else [])]
    titles = (f"{board.size_label}, MB{' (log scale)' if x.log else ''}", _quality_title(board))
    plot = Plot(
        x, _quality_scale(board, [row[column] for row in rows]), titles, legend=legend, strip=bool(collapsed)
    )
    _base_line(plot, board)
    if collapsed:
        band = {"x": plot.left, "y": plot.top - 24, "width": plot.right - plot.left, "height": 18, "rx": 4}
        plot.parts.append(tag("rect", "", class_="band", **band))
    for row in collapsed:
        tip = f"{trial_name(row)}\ncollapsed: {row['error']}"
        plot.parts.append(
            mark(plot.x(board.size(row)), plot.top - 15, None, data_tip=tip, data_key=row["trial_key"])
        )

    front = pareto_front(board)
    corners = [(plot.x(board.size(row)), plot.y(row[column])) for row in front]
    ends = [x for x, _ in corners[1:]] + [plot.right]
    plot.line(
        [point for (x, y), end in zip(corners, ends, strict=False) for point in ((x, y), (end, y))], "front"
    )
    on_front = {row["trial_key"] for row in front}
    rows.reverse()  # what is drawn last lies on top
    for row in sorted(rows, key=lambda row: (row["trial_key"] in on_front, _family(row) != "comb")):
        kind = "" if row["trial_key"] in on_front else "faint"
        plot.parts.append(_point(board, row, plot.x(board.size(row)), plot.y(row[column]), series, kind))
    if math.isfinite(board.size(picked)):
        _call_out(
            plot, plot.x(board.size(picked)), plot.y(picked[column]), trial_name(picked), board.metric.sign
        )
    return plot.svg(f"{board.metric.label} against {board.size_label}, with the Pareto front", style)


def bits_chart(board: Board) -> Markup:
    """Each kind of method's best trial at each code width, with its 95% interval."""
    series, column = _series(board), board.metric.column
    best: dict[tuple[str, int], Row] = {}
    for row in board.rows:
        if math.isfinite(stored_bits(row)):
            best.setdefault((_family(row), row["bits"]), row)
    intervals = {key: _interval(board, row) for key, row in best.items()}
    ends = [end for interval in intervals.values() for end in interval or () if end > 0]
    plot = Plot(
        Scale.around(map(stored_bits, best.values()), least=1),
        _quality_scale(board, [row[column] for row in best.values()] + ends),
        ("code width, bits" if board.imported else "stored bits per weight", _quality_title(board)),
        legend=list(series.items()),
    )
    _base_line(plot, board)
    for family, index in series.items():
        rows = sorted((row for (name, _), row in best.items() if name == family), key=stored_bits)
        style = f"s{index % COLOURS}"
        plot.line([(plot.x(stored_bits(row)), plot.y(row[column])) for row in rows], f"trend {style}")
        for row in rows:
            x = plot.x(stored_bits(row))
            if interval := intervals[family, row["bits"]]:
                low, high = map(plot.y, interval)
                caps = [(x - 4, low), (x + 4, low), (x, low), (x, high), (x - 4, high), (x + 4, high)]
                plot.line(caps, f"error {style}")
            plot.parts.append(_point(board, row, x, plot.y(row[column]), series))
    return plot.svg(f"{board.metric.label} against bits per weight")


def _interval(board: Board, row: Row) -> tuple[float, float] | None:
    score = row[board.metric.column]
    if board.metric is KL:  # each window's KL is already a difference from base
        windows = row["window_kl"] or []
        if len(windows) < 2:
            return None
        return Difference(
            score, float(np.std(windows, ddof=1)) / math.sqrt(len(windows)), len(windows)
        ).interval
    gap = board.base and difference(board.metric.column, row, board.base)
    return Difference(score, gap.stderr, gap.pairs).interval if gap else None


def _family(row: Row) -> str:
    family = "comb" if row["method"].startswith("comb_") else row["method"]
    return f"{family}, calibrated" if row["calibration"] and family in ("comb", "woq") else str(family)


def _series(board: Board) -> dict[str, int]:
    present = {_family(row) for row in board.rows}
    series = {family: index for index, family in enumerate(_FAMILIES) if family in present}
    for family in sorted(present - series.keys()):
        series[family] = next(index for index in range(len(present) + 1) if index not in series.values())
    return series


def _quality_scale(board: Board, values: list[float]) -> Scale:
    if board.metric is KL:
        return Scale.around(values, log=True)
    return Scale.around([*values, *([board.base[board.metric.column]] if board.base else [])])


def _quality_title(board: Board) -> str:
    if board.metric is KL:
        return "KL from the original, log scale (lower is better)"
    return f"{board.metric.label} ({'lower' if board.metric.sign > 0 else 'higher'} is better)"


def _base_line(plot: Plot, board: Board) -> None:
    if board.base and board.metric is not KL:
        y = plot.y(board.base[board.metric.column])
        plot.line([(plot.left, y), (plot.right, y)], "base")
        plot.text(plot.right, y - 5, "base", "tick halo", "end")


def _point(board: Board, row: Row, x: float, y: float, series: dict[str, int], kind: str = "") -> Markup:
    score = f"{board.metric.label} {number(row[board.metric.column])}"
    tip = f"{trial_name(row)}\n{score} · {number(board.size(row))} MB · {stored_bits(row):.3g} bits"
    return mark(x, y, series[_family(row)], kind, data_tip=tip, data_key=row["trial_key"])


def _call_out(plot: Plot, x: float, y: float, name: str, sign: int) -> None:
    """Rings the pick. Its label goes on the empty side of the front where there is room."""
    plot.parts.append(tag("circle", cx=x, cy=y, r=10, class_="ring"))
    label = name if len(name) <= 44 else f"{name[:43]}…"
    width = 6.6 * len(label)
    if x - 16 - width > plot.left:
        plot.text(x - 16, y + 4 + 6 * sign, label, "pick halo", "end")
    else:
        fits_below = y + 26 < plot.bottom if sign > 0 else y - 22 < plot.top
        plot.text(max(x - width / 2, plot.left + 4), y + 25 if fits_below else y - 16, label, "pick halo")
