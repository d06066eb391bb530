"""Choosing by whole files and by runtime, and what the reports show of such rows."""

import json
import re
import shlex

import numpy as np
import pytest
from scipy import stats

from orchestrator.choice.goal import Goal
from orchestrator.choice.paired import log_kl_ratio
from orchestrator.query.best import find_rankings, pick
from orchestrator.query.tradeoffs import pareto_front
from orchestrator.report import write_reports
from tests.orchestrator.command import quantsweep
from tests.orchestrator.rows import WINDOWS, comb, row, store_run

VLLM = ["vllm (SM80 or later; tensor parallel (1 or 3))", "transformers"]


def filed(made, size, runs_on=(), growth=1.0, **columns):
    kl = made["kl_divergence"]
    positions = [kl * growth ** (n - 8) for n in range(9)]
    sizes = {"file_size_mb": size, "original_size_mb": 270.0, "runs_on": list(runs_on)}
    return made | sizes | {"kl_p99": 8 * kl, "position_kl": positions} | columns


def without_bits(method, size, kl, runs_on=("llama.cpp",), bits=4, **options):
    made = row(bits=4, kl=kl)
    named = row("base", options={"method": method, **options})
    names = {
        key: named[key] for key in ("method", "params", "settings", "trial_id", "trial_key", "calibration")
    }
    facts = {"bits": bits, "bits_per_weight": size / 17, "kernel": "simulated", "layer_types": ["Q4_K"]}
    return filed(made | names, size, runs_on, **facts)


def shipping_rows():
    return [
        filed(row("base"), 540.0),
        filed(row(bits=8), 165.0, VLLM),
        filed(row(bits=4), 110.0, VLLM, growth=1.5),
        filed(comb(kl=0.03), 108.0),
        without_bits("gguf", 105.0, 0.02, bits=8, target_mb=105),
        without_bits("gguf", 92.0, 0.06, type="Q4_K_M"),
        without_bits("checkpoint", 91.0, 0.09, path="/files/their model.gguf"),
    ]


@pytest.fixture
def results(tmp_path):
    store_run(folder := tmp_path / "my results", shipping_rows())
    return folder


def best(results, *options):
    return quantsweep("best", "--results", results, *options)


def test_budgets_and_the_front_use_the_whole_file(results):
    (ranking,) = find_rankings(results, None, None, None)
    assert [r["file_size_mb"] for r in pareto_front(ranking)] == [91, 92, 105, 165]
    out = best(results, "--max-size-mb", 106).out
    assert "Ship gguf, 105MB:" in out and "file size 105.0 MB (39% of the original's 270.0 MB)" in out
    assert "model_size_mb" not in out and "decoding step" not in out


def test_rows_from_before_a_runtime_was_added_are_counted_and_never_taken_for_it(results):
    done = best(results, "--for", "sglang")
    assert done.code == 2 and "loads their export: 2 rows" in done.err and "--force" in done.err
    store_run(results, [filed(row(bits=8), 165.0, [*VLLM, "sglang (SM80+, TP 1)"])], night=1)
    out = best(results, "--for", "sglang").out
    assert "Ship woq, 8 bits" in out and "loads their export: 1 row" in out


def test_older_rows_fall_back_and_the_answer_says_so(results):
    store_run(results, [row(bits=6, model_size_mb=50.0)], night=1)
    out = best(results, "--max-size-mb", 60).out
    assert "Ship woq, 6 bits" in out and "1 row was measured before file sizes were recorded" in out
    assert "too old to record the runtimes that load them: 1 row" in best(results, "--for", "vllm").out


@pytest.mark.parametrize(
    ("runtime", "name", "format"),
    [("vLLM", "woq, 4 bits", "compressed-tensors"), ("llama.cpp", "gguf, 105MB", "gguf")],
)
def test_a_runtime_gets_what_it_loads_and_the_command(results, runtime, name, format):
    options = ("--for", runtime, "--max-size-mb", 120)
    out, (answer,) = best(results, *options).out, json.loads(best(results, *options, "--json").out)
    assert f"Ship {name}:" in out and "comb" not in out
    words = shlex.split(re.search("Export it: (.*)", out)[1])
    trial_id, rest = answer["best"]["trial_id"], ["--format", format, "--results", str(results)]
    assert words[2:] == [trial_id, f"./m-{trial_id[:8]}", *rest]
    assert shlex.split(answer["export_command"])[2:] == [trial_id, "DIR", *rest]
    assert ("Conditions in vllm: SM80 or later; tensor parallel (1 or 3)\n" in out) == (runtime == "vLLM")


def test_a_checkpoint_from_elsewhere_needs_no_export(results):
    out = best(results, "--for", "llama.cpp", "--max-kl", 0.1).out
    assert "needs no export: /files/their model.gguf" in out and "Export it" not in out


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (
            shipping_rows()[:4],
            ["llama.cpp"],
            "llama.cpp loads no working trial of m on text. There are trials for",
        ),
        (
            shipping_rows(),
            ["vllm", "--max-size-mb", 100],
            "that vllm loads meets --max-size-mb 100: the smallest is 110",
        ),
        ([row()], ["vllm"], "too old to record the runtimes"),
        ([row()], ["llamacpp"], "did you mean 'llama.cpp'"),
    ],
)
def test_when_nothing_qualifies_it_says_why(tmp_path, rows, options, message):
    store_run(tmp_path, rows)
    done = best(tmp_path, "--for", *options)
    assert done.code == 2 and message in done.err


def test_the_test_on_log_ratios_agrees_with_scipy():
    a, b = np.random.default_rng(0).lognormal(size=(2, 12))
    gap = log_kl_ratio({"window_kl": list(a)}, {"window_kl": list(b)})
    assert gap.interval == pytest.approx(tuple(stats.ttest_1samp(np.log(a / b), 0).confidence_interval()))


@pytest.mark.parametrize(
    ("ratios", "smaller_wins"),
    [
        ([1.12, 0.92] * 4, True),
        ([1.1, 1.11] * 4, False),  # plain differences would drown in the one hard window
        ([3.0, *[0.9, 1.1] * 3, 1.0], False),  # the test cannot tell, but the KL is far higher
    ],
)
def test_the_smaller_of_two_indistinguishable_files_wins(tmp_path, ratios, smaller_wins):
    windows = WINDOWS * 0.01 * np.array([100, *[1] * 7])
    rows = [
        filed(row(bits=bits, kl=float(kl.mean()), window_kl=kl.tolist()), size)
        for bits, kl, size in ((5, windows, 120.0), (4, windows * ratios, 100.0))
    ]
    store_run(tmp_path, rows)
    chosen = pick(find_rankings(tmp_path, None, None, None)[0], Goal())
    assert (chosen.row["bits"], chosen.instead_of is not None) == ((4, True) if smaller_wins else (5, False))


def test_the_reports_show_it_all_and_keep_twelve_columns(results):
    write_reports(results)
    page, markdown, tsv = ((results / f"reports/m.{kind}").read_text() for kind in ("html", "md", "tsv"))
    for text in ("KL by position", "KL 0.640 at a context of 256–511", "KL p99", VLLM[0], ">simulated<"):
        assert text in page
    for text in ("99th percentile of KL: 5.12", "256–511: 0.64", "Runs on: llama.cpp", "is simulated"):
        assert text in markdown
    lines = [line.split("\t") for line in tsv.splitlines()]
    assert {len(line) for line in lines} == {12}
    assert {line[10] for line in lines if line[4] == "gguf"} == {""}
    assert {line.count("|") for line in markdown.splitlines() if line.startswith("|")} == {14}
