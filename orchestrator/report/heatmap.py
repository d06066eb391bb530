"""Function × bits: which curve suits which width."""

import math
from dataclasses import dataclass

from orchestrator.query.labels import number, trial_name
from orchestrator.query.rankings import KL, Board
from orchestrator.store.reader import Row

SHADES = 6
_FIRST_STEP = {"KL": 0.05, "WER": 0.01, "accuracy": 0.002}
"""How far behind its column's best a cell is before it gets the next shade. Each later step is wider."""


@dataclass(frozen=True)
class Cell:
    text: str
    kind: str
    tip: str
    key: str


@dataclass(frozen=True)
class HeatMap:
    recipe: str
    widths: list[int]
    lines: list[tuple[str, str, list[Cell | None]]]
    """A name, the method's label where that is another, and a cell for each width."""


def heat_maps(board: Board) -> list[HeatMap]:
    """One map for each recipe, after one of each function's best if there are several."""
    table = board.tables[0]
    others = [
        row
        for row in table.rows + table.unmeasured
        if row["status"] != "ok" and (row["model"], row["dataset"]) == (board.model, board.dataset)
    ]
    rows = [row for row in board.rows + others if row["bits"]]  # best first, so the best of a cell wins it
    combs = [row for row in rows if row["function"]]
    yardstick = [row for row in rows if (row["method"], _recipe(row)) == ("woq", "fixed")]
    recipes = sorted({_recipe(row) for row in combs})
    maps = [_map(board, name, [row for row in combs if _recipe(row) == name], yardstick) for name in recipes]
    return [_map(board, "best of all recipes", combs, yardstick), *maps] if len(maps) > 1 else maps


def _recipe(row: Row) -> str:
    return f"{row['params']}, clip {row['clip']:g}" if row["clip"] else str(row["params"])


def _map(board: Board, recipe: str, combs: list[Row], yardstick: list[Row]) -> HeatMap:
    widths = sorted({row["bits"] for row in combs})
    grid: dict[str, dict[int, Row]] = {}
    for row in combs + [row for row in yardstick if row["bits"] in widths]:
        grid.setdefault(row["method"], {}).setdefault(row["bits"], row)
    best: dict[int, float] = {}
    for row in (row for line in grid.values() for row in line.values() if row["status"] == "ok"):
        best[row["bits"]] = min(best.get(row["bits"], math.inf), board.metric.loss(row))

    def behind(row: Row) -> float:
        if row["status"] != "ok":
            return math.inf
        gap, least = board.metric.loss(row) - best[row["bits"]], abs(best[row["bits"]])
        return gap / max(least, 1e-12) if gap else 0.0

    def cell(row: Row) -> Cell:
        if row["status"] != "ok":
            return Cell(
                row["status"], f"out {row['status']}", f"{trial_name(row)}\n{row['error']}", row["trial_key"]
            )
        shade = sum(behind(row) > _FIRST_STEP[board.metric.label] * 2.5**step for step in range(SHADES - 1))
        standing = f"{behind(row):.1%} behind the best" if behind(row) else "the best"
        text = number(row[board.metric.column], 3 if board.metric is KL else 4)
        kind = f"h{shade}" + ("" if behind(row) else " top")
        return Cell(text, kind, f"{trial_name(row)}\n{standing} at this width", row["trial_key"])

    def order(method: str) -> tuple[bool, float]:
        gaps = [min(behind(row), 1000) for row in grid[method].values()]
        return method == "woq", sum(map(math.log1p, gaps)) / len(gaps)

    lines = []
    for method in sorted(grid, key=order):
        function = None if board.imported else next(iter(grid[method].values()))["function"]
        cells = [cell(grid[method][width]) if width in grid[method] else None for width in widths]
        lines.append((function or method, method if function and function not in method else "", cells))
    return HeatMap(recipe, widths, lines)
