"""A heat map of functions against bits, which shows the curve that suits each width."""

import math
from dataclasses import dataclass

from orchestrator.methods import UNIFORM, code_width
from orchestrator.query.labels import number, trial_name
from orchestrator.query.rankings import KL, Ranking
from orchestrator.store.reader import Row

SHADES = 6
_FIRST_STEP = {"KL": 0.05, "WER": 0.01, "accuracy": 0.002}
"""A cell this far behind its column's best gets the next shade. Each later step is wider."""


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
    """Each line has a name, the method's label if that differs from the name, and a cell for each width."""


def heat_maps(ranking: Ranking) -> list[HeatMap]:
    """Returns a map for each recipe. If there are several, a map of each function's best trials comes first."""
    table = ranking.tables[0]
    others = [
        row
        for row in table.rows + table.unmeasured
        if row["status"] != "ok" and (row["model"], row["dataset"]) == (ranking.model, ranking.dataset)
    ]
    rows = list(filter(code_width, ranking.rows + others))  # best first, so the best of a cell wins it
    curves = [row for row in rows if row["function"]]
    uniform = [row for row in rows if (row["method"], _recipe(row)) == (UNIFORM, "fixed")]
    recipes = sorted({_recipe(row) for row in curves})
    maps = [_map(ranking, name, [row for row in curves if _recipe(row) == name], uniform) for name in recipes]
    return [_map(ranking, "best of all recipes", curves, uniform), *maps] if len(maps) > 1 else maps


def _recipe(row: Row) -> str:
    return f"{row['params']}, clip {row['clip']:g}" if row["clip"] else str(row["params"])


def _map(ranking: Ranking, recipe: str, curves: list[Row], uniform: list[Row]) -> HeatMap:
    widths = sorted({row["bits"] for row in curves})
    matrix: dict[str, dict[int, Row]] = {}
    for row in curves + [row for row in uniform if row["bits"] in widths]:
        matrix.setdefault(row["method"], {}).setdefault(row["bits"], row)
    best: dict[int, float] = {}
    for row in (row for line in matrix.values() for row in line.values() if row["status"] == "ok"):
        best[row["bits"]] = min(best.get(row["bits"], math.inf), ranking.metric.loss(row))

    def behind(row: Row) -> float:
        if row["status"] != "ok":
            return math.inf
        gap, least = ranking.metric.loss(row) - best[row["bits"]], abs(best[row["bits"]])
        return gap / max(least, 1e-12) if gap else 0.0

    def cell(row: Row) -> Cell:
        if row["status"] != "ok":
            return Cell(
                row["status"], f"out {row['status']}", f"{trial_name(row)}\n{row['error']}", row["trial_key"]
            )
        shade = sum(behind(row) > _FIRST_STEP[ranking.metric.label] * 2.5**step for step in range(SHADES - 1))
        standing = f"{behind(row):.1%} behind the best" if behind(row) else "the best"
        text = number(row[ranking.metric.column], 3 if ranking.metric is KL else 4)
        kind = f"h{shade}" + ("" if behind(row) else " top")
        return Cell(text, kind, f"{trial_name(row)}\n{standing} at this width", row["trial_key"])

    def order(method: str) -> tuple[bool, float]:
        gaps = [min(behind(row), 1000) for row in matrix[method].values()]
        return method == UNIFORM, sum(map(math.log1p, gaps)) / len(gaps)

    lines = []
    for method in sorted(matrix, key=order):
        function = None if ranking.imported else next(iter(matrix[method].values()))["function"]
        cells = [cell(matrix[method][width]) if width in matrix[method] else None for width in widths]
        lines.append((function or method, method if function and function not in method else "", cells))
    return HeatMap(recipe, widths, lines)
