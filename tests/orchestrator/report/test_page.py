"""The page in a real browser. Each test appends a script that acts as a user and reports what it sees."""

import html
import json
import re
import shutil
import subprocess

import pytest

from orchestrator.report import write_reports
from tests.orchestrator.rows import comb, large_sweep, row, store_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium (apt install chromium)")

WATCH = """<script>
const errors = [];
addEventListener("error", (event) => errors.push(event.message || "something did not load"), true);
</script>"""
ACT = """<script>
const $ = (s) => document.querySelector(s), $$ = (s) => [...document.querySelectorAll(s)];
const visible = (s) => $$(s).filter((node) => node.checkVisibility());
const heading = (text) => $$("#trials th").find((th) => th.textContent === text);
const column = (text) => visible(`#trials td:nth-child(${heading(text).cellIndex + 1})`)
  .map((c) => c.textContent);
const fire = (node, type) => node.dispatchEvent(new MouseEvent(type, {bubbles: true}));
const enter = (s, value) => { $(s).value = value; fire($(s), "input"); };
const seen = {};
try { %s } catch (error) { errors.push(String(error)); }
const overflow = document.documentElement.scrollWidth - innerWidth;
const outside = $$("[src], link[href]:not([href^='data:'])").length
  + performance.getEntriesByType("resource").length;
document.body.textContent = "SEEN" + JSON.stringify({...seen, errors, overflow, outside});
</script>"""


def visit(page, script, width=1360):
    copy = page.with_name("visited.html")
    copy.write_text(page.read_text().replace("<title>", f"{WATCH}<title>", 1) + ACT % script)
    offline = [
        "--disable-background-networking",
        "--disable-component-update",
        "--host-resolver-rules=MAP * ~NOTFOUND",
    ]
    flags = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--no-first-run",
        *offline,
    ]
    flags += [f"--user-data-dir={page.parent / 'profile'}", f"--window-size={width},900", "--dump-dom"]
    dump = subprocess.run(
        [CHROMIUM, *flags, copy.as_uri()], capture_output=True, text=True, timeout=120, check=True
    )
    seen = json.loads(html.unescape(re.search(r"<body>SEEN(.*)</body>", dump.stdout, re.S)[1]))
    assert seen["errors"] == [] and seen["outside"] == 0 and seen["overflow"] <= 0
    return seen


def test_500_rows(tmp_path):
    rows = large_sweep()
    for night in range(3):
        store_run(tmp_path, rows, night)
    write_reports(tmp_path)
    seen = visit(
        tmp_path / "reports" / "m.html",
        """
        seen.headings = visible("h2").map((h) => h.textContent);
        seen.points = $$(".chart")[0].querySelectorAll("[data-key]").length;
        seen.bars = $$(".chart .error").length;
        seen.nights = $(".history .trend").points.length;
        heading("KL").click(); seen.up = column("KL"); seen.ranks = column("Rank");
        heading("KL").click(); seen.down = column("KL");
        enter("[name=search]", "ASINH nlr_t"); seen.searched = column("Bits").sort();
        enter("[name=search]", ""); enter("[name=status]", "failed"); seen.failed = column("Note");
        const point = $(".chart .mark[data-key]");
        fire(point, "pointermove"); seen.tip = $("#tip").checkVisibility() && $("#tip").textContent;
        fire(point, "click");
        seen.found = visible(".found").map((tr) => tr.dataset.trial === point.dataset.key);
        $("[name=front]").click(); seen.front = column("Bits").sort();
        enter("select.recipe", "ones_naive");
        seen.heat = visible(".heat").map((map) => [map.tBodies[0].rows.length, map.rows[0].cells.length]);
        """,
    )
    ok = sorted(r["kl_divergence"] for r in rows if r["status"] == "ok")
    failed = sum(r["status"] == "failed" for r in rows)
    assert len(rows) == len(seen["up"]) == 500
    assert seen["headings"][0].startswith("Ship ")
    assert seen["headings"][1:4] == ["Quality against size", "Quality against bits", "Function × bits"]
    assert (seen["points"], seen["bars"], seen["nights"]) == (500 - failed - 1, 6 + 2 + 5 + 5, 3)
    assert [float(kl) for kl in seen["up"][: len(ok)]] == pytest.approx(ok, rel=0.005)
    assert [float(kl) for kl in seen["down"][: len(ok)]] == pytest.approx(ok[::-1], rel=0.005)
    assert set(seen["ranks"][len(ok) :]) == {"–"}
    assert seen["searched"] == ["4", "5", "6", "7", "8"]
    assert len(seen["failed"]) == failed and all("out of memory" in note for note in seen["failed"])
    assert "KL" in seen["tip"] and seen["found"] == [True]
    assert seen["front"] == ["3", "4", "5", "6", "7", "8"]
    assert seen["heat"] == [[19 + 1, 1 + 5]]


def test_3_rows_on_a_narrow_screen(tmp_path):
    store_run(tmp_path, [row("base"), row(), row(bits=8)])
    write_reports(tmp_path)
    script = """
    seen.first = $("h2").textContent; seen.ranks = column("Rank");
    seen.broken = /NaN|"nan|None/.test($("main").innerHTML);
    """
    seen = visit(tmp_path / "reports" / "m.html", script, width=500)
    assert (seen["first"], seen["ranks"], seen["broken"]) == ("Ship woq, 8 bits", ["", "1", "2"], False)


def test_labels_stay_text_and_each_dataset_has_its_own_ranking(tmp_path):
    label = """</script><img src=x onerror="errors.push(1)"> '#?{{ 7 * 7 }}"""
    rows = [row(model=label, dataset=label), row(model=label, bits=8, dataset="z")]
    store_run(tmp_path, [*rows, comb(model=label, dataset=label, status="collapsed", error=label)])
    index = write_reports(tmp_path)[-1]
    seen = visit(
        index, 'seen.text = $("h2 a").textContent; seen.target = decodeURIComponent($("h2 a").pathname)'
    )
    assert seen["text"] == label
    seen = visit(
        index.parent / seen["target"],
        """
        const ship = () => visible(".verdict h2").map((h) => h.textContent);
        seen.title = $("h1").textContent; seen.ranks = column("Rank");
        seen.first = ship(); $$(".tabs button")[1].click(); seen.second = ship();
        """,
    )
    assert (seen["title"], seen["ranks"]) == (label, ["1", "1", "–"])
    assert (seen["first"], seen["second"]) == (["Ship woq, 4 bits"], ["Ship woq, 8 bits"])
