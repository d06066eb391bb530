import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from xml.etree import ElementTree

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from orchestrator.report import write_reports
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import comb, row, store_run

HEADER = """accuracy bits clip dataset method model params
peak_mem_alloc_mb peak_mem_reserv_mb perplexity time_ms wer"""


def reported(results, *nights):
    for night, rows in enumerate(nights):
        store_run(results, rows, night)
    write_reports(results)
    return results / "reports"


def tsv(path):
    return pd.read_csv(path, sep="\t")


def rendered(path):
    return ElementTree.fromstring(
        f"<div>{MarkdownIt('commonmark').enable('table').render(path.read_text())}</div>"
    )


def cells(path):
    return [["".join(cell.itertext()) for cell in line] for line in rendered(path).iter("tr")]


def test_columns_order_and_precision(tmp_path):
    def costing(bits, reserved, allocated, time, **more):
        return row(bits=bits, peak_mem_reserv_mb=reserved, peak_mem_alloc_mb=allocated, time_ms=time, **more)

    exact = {"accuracy": 0.1234567890123, "perplexity": 1234567.89}
    rows = [
        row("base"),
        costing(4, 2, 1, 1),
        costing(5, 1, 2, 1),
        costing(6, 1, 1, 2),
        costing(7, 1, 1, 1, **exact),
    ]
    reports = reported(tmp_path, rows)
    lines = (reports / "m.tsv").read_text().splitlines()
    assert lines[0].split("\t") == HEADER.split()
    assert lines[1] == "0.1234567890123\t7\t0.0\ttext\twoq\tm\tfixed\t1.0\t1.0\t1234567.89\t1.0\t0.0"
    assert tsv(reports / "m.tsv")[["bits", "params"]].values.tolist() == [
        *([b, "fixed"] for b in (7, 6, 5, 4)),
        [32, "----"],
    ]
    header, first, *rest = cells(reports / "m.md")
    assert header == ["", *HEADER.split()]
    assert " ".join(first) == "0 0.123457 7 0 text woq m fixed 1 1 1.23457e+06 1 0"
    assert [line[0] for line in rest] == ["1", "2", "3", "4"]


def test_the_markdown_recommends_plots_and_explains(tmp_path):
    rows = [row("base"), row(bits=8), comb("asinh", 6), comb("log(sin)", 8)]
    rows += [row(bits=2, kl=0.0, status="collapsed", error="output is not finite", perplexity=float("nan"))]
    rows += [
        row(bits=3, status="failed", error="out of\nmemory"),
        row("ao_woq", status="skipped", error="odd widths"),
    ]
    reports = reported(tmp_path, rows)
    text = (reports / "m.md").read_text()
    above, below = text.split("## Results")
    assert "**Ship comb_15 (asinh), 6 bits, nlr**" in above
    assert "{method: comb, bits: 6, function: asinh, params: nlr}" in above
    for note in (
        "Protocol: window 512, dtype float32",
        "Hardware: Test CPU",
        "comb_15: asinh, f(x) = asinh x",
        "comb_log(sin): the composition log(sin)",
        "Row 0, woq, 2 bits: output is not finite",
        "woq, 3 bits on text: out of memory",
        "ao_woq, 4 bits on text: odd widths",
    ):
        assert note in below
    assert tsv(reports / "m.tsv")["bits"].tolist() == [2, 6, 8, 8, 32]
    plot = ElementTree.parse(reports / rendered(reports / "m.md").find(".//img").get("src"))
    assert len(plot.findall(".//*[@data-key]")) == 4


def test_each_recipe_stands_beside_base_woq_and_ao_woq(tmp_path):
    reports = reported(
        tmp_path, [row("base"), row(), row("ao_woq"), row("hqq"), comb(), comb("log", params="ones_naive")]
    )
    assert sorted(path.name for path in (reports / "m").iterdir()) == [
        "nlr.md",
        "nlr.tsv",
        "ones_naive.md",
        "ones_naive.tsv",
    ]
    assert sorted(tsv(reports / "m" / "nlr.tsv")["method"]) == ["ao_woq", "base", "comb_15", "woq"]


def test_no_two_rows_look_the_same(tmp_path):
    calibrated = [comb(options={"weighted": True}, calibration=name) for name in ("a.txt", "b.txt")]
    clipped = [row(options={"clip": clip}) for clip in (0.001, 0.0010000001)]
    _, *lines = cells(reported(tmp_path, [*calibrated, *clipped, row()]) / "m.md")
    assert len({tuple(line[2:8]) for line in lines}) == 5
    assert {"fixed", "nlr_w_cal=a.txt:16", "nlr_w_cal=b.txt:16"} < {line[7] for line in lines}


def test_the_newest_measured_row_is_shown_and_its_age_is_told(tmp_path):
    first = [row("base"), row(bits=4, kl=0.5), row(bits=5), row(bits=6, kl=1e-9)]
    second = [row("base", checkpoint="b"), row(bits=4, kl=0.7, checkpoint="b")]
    reports = reported(tmp_path, first, [*second, row(bits=5, checkpoint="b", status="failed", error="boom")])
    assert tsv(reports / "m.tsv")["perplexity"].tolist() == [
        r["perplexity"] for r in (second[1], *first[2:], second[0])
    ]
    text = (reports / "m.md").read_text()
    assert "2 rows (1, 2): measured on an older checkpoint" in text
    assert "Row 1, woq, 5 bits: a later attempt failed on 2025-01-02: boom" in text
    assert "**Ship woq, 4 bits**" in text


@pytest.mark.parametrize(
    "change", [{"window": 128}, {"device_name": "Other CPU"}, {"dtype": "bfloat16", "trial_key": "k"}]
)
def test_the_newest_setting_takes_the_plain_names_and_the_old_one_moves(tmp_path, change):
    reports = reported(tmp_path, [row(bits=8), comb()])
    (reports / "m" / "mine.md").write_text("my notes")
    store_run(tmp_path, [row(**change)], night=1)
    write_reports(tmp_path, ["m"])
    assert tsv(reports / "m.tsv")["bits"].tolist() == [4]
    assert tsv(reports / "m" / "window512_float32_Test-CPU.tsv")["bits"].tolist() == [4, 8]
    assert (reports / "m" / "window512_float32_Test-CPU" / "nlr.md").exists()
    assert not (reports / "m" / "nlr.md").exists()
    assert (reports / "m" / "mine.md").read_text() == "my notes"


def test_labels_stay_text_and_stay_inside_the_folder(tmp_path):
    labels = ["../../out", "/abs", "..", "a/b", "a-b", "a|b", "a\tb", "=cmd()", "<i>x</i>", "[x](y)", "*x*"]
    labels += ["index", "imported", "A", "a", "a.md", "é" * 200]
    reports = reported(tmp_path / "in" / "results", [comb(model=label, dataset=label) for label in labels])
    assert {path.name for path in reports.parent.iterdir()} == {"trials", "runs", "reports"}
    assert all(reports.parent in path.parents for path in tmp_path.rglob("*") if path.is_file())
    assert len({path.name.casefold() for path in reports.glob("*.html")}) == len(labels) + 1
    assert sorted(cells(path)[1][6] for path in reports.glob("*.md") if path.is_file()) == sorted(labels)
    in_sheets = sorted(tsv(path)["model"][0] for path in reports.glob("*.tsv"))
    assert in_sheets == sorted("'=cmd()" if label == "=cmd()" else label for label in labels)


def test_runs_that_report_at_once_show_each_trial_once(tmp_path):
    def run(index):
        store_run(tmp_path, [row("base"), row(bits=4 + index), row(model=f"own{index}")], sweep=f"s{index}")
        write_reports(tmp_path, ["m", f"own{index}"])

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3)))
    assert tsv(tmp_path / "reports" / "m.tsv")["bits"].tolist() == [4, 5, 6, 32]
    index = (tmp_path / "reports" / "index.html").read_text()
    assert all(f'href="{model}.html"' in index for model in ("m", "own0", "own1", "own2"))


@pytest.mark.parametrize(
    "rows",
    [
        [row("base")],
        [row(status="failed", error="boom")],
        [row(kl=0.0), row(bits=8, kl=0.0)],
        [row(window_kl=[0.6]), comb(status="pruned")],
        [comb(status="collapsed", kl_divergence=float("nan"), model_size_mb=None, time_ms=None)],
    ],
    ids=["only base", "only a failure", "lossless", "one window", "only a collapse"],
)
def test_thin_results_still_get_a_report(tmp_path, rows):
    reports = reported(tmp_path, rows, rows)
    assert len(tsv(reports / "m.tsv")) == sum(r["status"] in ("ok", "collapsed") for r in rows)
    assert (reports / "m.html").read_text().count("<tbody data-trial") == len(rows)


def test_report_refuses_a_folder_without_results(tmp_path):
    done = quantsweep("report", "--results", tmp_path / "none")
    assert done.code == 2 and "no results in" in done.err
    assert not (tmp_path / "none").exists()


def test_report_and_the_queries_import_neither_ray_nor_torch(tmp_path):
    for night in range(2):
        store_run(tmp_path / "results", [row("base"), row(), row(bits=8)], night)
    script = """
import sys
from orchestrator.cli import build_app
for command in ("report", "best", "compare", "accept latest", "import results/reports/m.tsv"):
    assert not build_app()(command.split(), standalone_mode=False)
assert not {"ray", "torch"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
