"""The whole page in a real browser: its table, its filter, its labels and its width."""

import shlex

import pytest

from orchestrator.report import write_reports
from tests.orchestrator.command import quantsweep
from tests.orchestrator.query.test_shipping import VLLM, filed, shipping_rows, without_bits
from tests.orchestrator.report.pages import column, copy, follow, page_of, shown_trials, texts
from tests.orchestrator.rows import comb, large_sweep, row, store_run

MIXED = {"method": "comb", "function": "asinh", "target_bits": 4.5}


def test_500_rows(visit, tmp_path):
    rows = large_sweep()
    page = visit(page_of(tmp_path, rows, nights=3))
    ok = sorted(r["kl_divergence"] for r in rows if r["status"] == "ok")
    failed = sum(r["status"] == "failed" for r in rows)
    headings = texts(page, "h2")
    assert headings[0].startswith("Ship ")
    assert headings[1:4] == ["Quality against size", "Quality against bits", "Function × bits"]
    assert page.locator(".chart").first.locator("[data-key]").count() == 500 - failed - 1
    assert page.locator(".wide .error").count() == 6 + 2 + 5 + 5
    assert page.locator(".history .trend").first.evaluate("line => line.points.length") == 3

    for expected in (ok, ok[::-1]):
        page.click("#trials th button:text-is('KL')")
        shown = column(page, "KL")
        assert len(shown) == 500
        assert [float(kl) for kl in shown[: len(ok)]] == pytest.approx(expected, rel=0.005)
        assert set(column(page, "Rank")[len(ok) :]) == {"–"}
    page.fill("[name=search]", "ASINH nlr_t_lin")
    assert sorted(column(page, "Stored bits")) == [f"{bits}.02" for bits in range(4, 9)]
    page.fill("[name=search]", "")
    page.select_option("[name=status]", "failed")
    assert ["out of memory" in note for note in texts(page, ".remark")] == [True] * failed
    page.select_option("[name=status]", "")
    page.check("[name=front]")
    assert sorted(column(page, "Stored bits")) == [f"{bits}.02" for bits in range(3, 9)]
    page.select_option("select.recipe", "ones_naive")
    assert len(texts(page, ".heat tbody tr")) == 19 + 1 and len(texts(page, ".heat thead th")) == 5


def test_the_filter_finds_every_name_that_the_page_prints(visit, tmp_path):
    rows = [
        *shipping_rows(),
        row(options={"group_size": 64, "clip": 0.01}),
        comb("log(sin)", 5),
        comb("square", 5),
        comb(options={"weighted": True, "rounding": "gptq"}),
        comb(options={"weighted": True, "rounding": "gptq"}, calibration="my [a+] (other) ünï.txt", kl=0.001),
        comb("log", status="collapsed", error="broken"),
        comb("erf", status="failed", error="out of memory"),
    ]
    page = visit(page_of(tmp_path, rows, nights=2), "phone")
    printed = page.evaluate("""() => [
      ...all("[data-key][data-tip]").map((node) => [node.dataset.tip.split("\\n")[0], node.dataset.key]),
      ...all("[data-name]").map((node) => [node.dataset.name, node.dataset.key]),
      ...all(".call-out").map((node) => [node.textContent, node.dataset.trial]),
      ...all("[data-pick]").map((node) => [node.querySelector("h2").textContent.slice(5), node.dataset.pick]),
      ...all("tr[data-key]").map((node) => [node.querySelector("a").textContent, node.dataset.key]),
      ...all("#trials tbody").map((node) => [node.querySelector("button").textContent, node.dataset.trial]),
    ]""")
    assert {key for _, key in printed} == {made["trial_key"] for made in rows}
    assert any(name.endswith("…") for name, _ in printed)
    for name, key in {*map(tuple, printed), *((made["trial_id"], made["trial_key"]) for made in rows)}:
        page.fill("[name=search]", name)
        assert key in (shown := shown_trials(page)) and len(shown) <= 5, name

    others = page.locator(".legend, .key, .heat tbody th, select.recipe option:not(:first-child)")
    for name in set(others.all_text_contents()):
        page.fill("[name=search]", name)
        assert 0 < len(shown_trials(page)) < len(rows), name
    for typed, matches in {
        "comb_1": [9],
        "m on text: woq, 8 bits": [1],
        "LLAMA.CPP": [4, 5, 6],
        "squ": [9],
        "out of memory": [13],
        "(.*": [],
    }.items():
        page.fill("[name=search]", typed)
        assert set(shown_trials(page)) == {rows[index]["trial_key"] for index in matches}, typed


def test_the_filter_takes_names_whole_and_a_runtime_for_what_it_loads(visit, tmp_path):
    rejected = "vLLM rejects it, because woq of this width needs groups. So does SGLang."
    rows = [filed(row(), 110.0, VLLM), filed(row("ao_woq", notes=rejected), 100.0)]
    page = visit(page_of(tmp_path, [made | {"sweep": "vllm"} for made in rows]))
    for typed, matches in {"vllm": [0], "sglang": [], "woq": [0], "ao_woq": [1], "needs groups": [1]}.items():
        page.fill("[name=search]", typed)
        assert shown_trials(page) == [rows[index]["trial_key"] for index in matches], typed
    page = visit(page_of(tmp_path / "alone", [row("ao_woq")]))
    page.fill("[name=search]", "woq")
    assert shown_trials(page) == []


def test_a_width_is_of_stored_bits_wherever_it_is_shown(visit, tmp_path):
    rows = [
        filed(row(bits=4), 80.0),
        without_bits("gguf", 102.0, 0.05, bits=4, type="Q4_K_M"),
        without_bits("gguf", 93.5, 0.07, bits=8, target_mb=94),
        without_bits("checkpoint", 93.5, 0.08, bits=5, path="/files/same.gguf"),
        filed(comb(kl=0.3), 78.0)
        | {name: row("base", options=MIXED)[name] for name in ("params", "settings", "trial_key")}
        | {"bits": 8, "bits_per_weight": 4.496},
    ]
    page = visit(page_of(tmp_path, rows))
    names = ["gguf, Q4_K_M", "gguf, 94MB", "checkpoint, files/same.gguf", "comb_15 (asinh), nlr_tb4.5"]
    assert texts(page, "#trials tbody .name button") == [*names, "woq, 4 bits"]
    assert column(page, "Stored bits") == ["6.00", "5.50", "5.50", "4.50", "4.02"]
    best = page.locator("section:has(> h2:text('The best at each width')) tbody tr").all()
    for line, name, amount in zip(best, [names[3], names[1], names[0]], (2, 2, 1), strict=True):
        page.select_option("[name=bits]", label=f"{line.locator('td').first.text_content()} bits")
        shown = texts(page, "#trials tbody .name button")
        assert (line.locator("a").text_content(), shown[0], len(shown)) == (name, name, amount)
    assert texts(page, ".heat") == []  # a mix of widths has no column there
    assert (tmp_path / "reports/m.md").read_text().count("Stored bits per weight: 5.50.") == 2
    assert "comb_15 nlr_tb4.5  " in quantsweep("status", "last", "--results", tmp_path).out


@pytest.mark.parametrize("hand", ["mouse", "finger", "keyboard"])
def test_every_working_row_gives_its_command(visit, tmp_path, hand):
    rows = [*shipping_rows(), comb("log", status="collapsed", error="broken"), comb("erf", status="pruned")]
    page = visit(page_of(tmp_path, rows), "phone" if hand == "finger" else "desktop")
    formats = {}
    for index, made in enumerate(rows):
        trial = f"tbody[data-trial='{made['trial_key']}']"
        name = page.locator(f"{trial} .name button")
        name.press("Enter") if hand == "keyboard" else name.tap() if hand == "finger" else name.click()
        assert made["trial_id"] in texts(page, f"{trial} .facts")[0]
        for command in texts(page, f"{trial} .export pre"):
            words = shlex.split(command)
            assert words[2] == made["trial_id"] and words[-2:] == ["--results", str(tmp_path)]
            assert f"\n{command}\n" in (tmp_path / "reports/m.md").read_text()
            formats[index] = words[5:-2]
    served = ["compressed-tensors"]
    assert formats == {1: served, 2: served, 3: [], 4: ["gguf"], 5: ["gguf"]}
    assert "/files/their model.gguf" in texts(page, "#trials pre")
    first = "#trials tbody:nth-of-type(2)"
    if hand == "keyboard":
        page.focus(f"{first} .name button")
        page.keyboard.press("Tab")
        assert page.text_content(":focus") == "Copy"
    assert [copy(page, f"{first} .export")] == texts(page, f"{first} pre")


@pytest.mark.parametrize("screen", ["desktop", "phone"])
def test_a_trials_name_and_notes_stay_in_view(visit, tmp_path, screen):
    note = "The layers of the first block stay unquantized. " * 20 + "That is all."
    scores = [{"task": f"a_long_task_{n}", "metric": "acc", "value": 0.5} for n in range(6)]
    page = visit(page_of(tmp_path, [filed(row(notes=note, task_scores=scores), 110.0, VLLM)]), screen)
    assert texts(page, ".remark") == [note]
    frame = page.locator(".tall")
    for end in (0, 10_000):
        assert bool(frame.evaluate("(node, end) => (node.scrollLeft = end, node.scrollLeft)", end)) == bool(
            end
        )
        outer = frame.bounding_box()
        for box in (page.locator(each).bounding_box() for each in ("tbody .name", ".remark")):
            assert outer["x"] - 1 <= box["x"] and box["x"] + box["width"] <= outer["x"] + outer["width"] + 1
        assert page.locator("tbody .name").bounding_box()["width"] < outer["width"] / 2


def test_a_phone_shows_readable_charts_and_never_scrolls_sideways(visit, tmp_path):
    long = "W" * 90
    made = [row("base", dataset=long), row(dataset=long), row(bits=8, dataset=long, notes=long)]
    made += [comb(dataset=long, options={"weighted": True}, calibration=long), row(dataset="z")]
    made += [row(bits=3, dataset=long, status="failed", error=long * 5)]
    page = visit(page_of(tmp_path / long, [r | {"device_name": long} for r in made], nights=2), "phone")
    page.tap(".answer:visible summary")
    assert texts(page, "h2")[0] == "Ship woq, 8 bits"
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    sizes = page.locator("figure .chart:visible").evaluate_all(
        "charts => charts.map((chart) => parseFloat(getComputedStyle(chart).fontSize) * chart.getScreenCTM().a)"
    )
    assert len(sizes) == 5 and min(sizes) > 10
    follow(page, "All models")


def test_labels_stay_text_and_each_dataset_has_its_own_ranking(visit, tmp_path):
    label = """</script><img src=x onerror="undefined()"> '#?{{ 7 * 7 }}"""
    rows = [row(model=label, dataset=label, notes=label), row(model=label, bits=8, dataset="z")]
    store_run(tmp_path, [*rows, comb(model=label, dataset=label, status="collapsed", error=label)])
    page = visit(write_reports(tmp_path)[-1])
    follow(page, label)
    assert (page.text_content("h1"), column(page, "Rank")) == (label, ["1", "1", "–"])
    assert texts(page, ".verdict h2") == ["Ship woq, 4 bits"] and label in texts(page, ".caveat")
    page.click(".wide .cross[data-key]")
    assert texts(page, "#tip button")[0].endswith(f"collapsed: {label}")
    page.fill("[name=search]", label)
    assert len(shown_trials(page)) == 3
    page.get_by_role("button", name="z", exact=True).click()
    assert texts(page, ".verdict h2") == ["Ship woq, 8 bits"]
    assert page.locator("img").count() == 0
