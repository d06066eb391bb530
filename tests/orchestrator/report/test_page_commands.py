"""Every command that the page of a real sweep prints, run from another folder."""

import json
import shlex
from pathlib import Path

from tests.llama_cpp import sample_text, tiny_gguf_model
from tests.orchestrator.command import quantsweep
from tests.orchestrator.report.pages import column, shown_trials, texts

SPEC = """
models: [./tiny]
datasets: [./notes.txt]
calibration: {path: ./other.txt, windows: 4}
eval: {window: 32, max_tokens: 128}
gates: [{method: comb, max_kl: 1.0e-9}]
methods:
  - {method: woq, bits: [4, 8], group_size: 32}
  - {method: comb, function: asinh, bits: 3}
  - {method: gguf, type: Q4_K_M}
  - {method: gguf, target_mb: 0.11}
  - {method: mlx, bits: 4, group_size: 32}
"""
COLUMNS = {"max-size-mb": "File MB", "max-bits": "Stored bits", "max-kl": "KL"}
ASK = """(address) => {
  history.replaceState(null, "", address);
  readAddress();
  const answer = document.querySelector(".answer:not([hidden])");
  return [answer.dataset.pick, ...all("pre", answer).map((node) => node.textContent)];
}"""


def typed(command, *more):
    return quantsweep(*shlex.split(command)[1:], *more)


def test_every_command_works_from_another_folder_and_each_file_fits(visit, tmp_path, monkeypatch):
    home, elsewhere = tmp_path / "my sweep", tmp_path / "elsewhere"
    tiny_gguf_model(home / "tiny", num_hidden_layers=1)
    for seed, name in enumerate(("notes.txt", "other.txt")):
        (home / name).write_text(sample_text(seed, words=1000))
    (home / "sweep.yaml").write_text(SPEC)
    monkeypatch.chdir(home)
    night = quantsweep("nightly", "sweep.yaml", "--in-process")
    assert night.code == 3, night
    elsewhere.mkdir()
    monkeypatch.chdir(elsewhere)
    page = visit(home / "results/reports/tiny.html")

    figures = {
        limit: dict(zip(shown_trials(page), column(page, name), strict=True))
        for limit, name in COLUMNS.items()
    }
    exports, files, sizes = {}, {}, {}
    for row in page.locator("#trials tbody:has(.export)").all():
        key = row.get_attribute("data-trial")
        exports[key] = row.locator("pre").text_content()
        done = typed(exports[key])
        assert done.code == 0 and "warning" not in done.err, done
        written = Path(shlex.split(exports[key])[3]).iterdir()
        files[key] = [path for path in written if path.suffix in (".gguf", ".safetensors")]
        sizes[key] = sum(path.stat().st_size for path in files[key]) / 1e6
        assert 0.99 * float(figures["max-size-mb"][key]) < sizes[key] <= float(figures["max-size-mb"][key])
    assert len(exports) == 6

    asked, picks = set(), set()
    for runtime in page.locator("[name=runtime]").evaluate_all("nodes => nodes.map((node) => node.value)"):
        limits = [(limit, figures[limit][key]) for limit in COLUMNS for key in exports]
        for limit, figure in [("recommended", ""), ("max-size-mb", ""), *limits]:
            key, *printed = page.evaluate(ASK, f"#for={runtime}&{limit}={figure}")
            assert key or runtime or limit == "max-kl"  # a row's own size and bits admit it
            if not key:
                continue
            assert printed[0] == exports[key]
            if figure and limit == "max-size-mb":
                assert sizes[key] <= float(figure)
            elif figure and limit == "max-bits":
                assert float(figures[limit][key]) <= float(figure)
            if (runtime, limit, key) not in asked:
                [answer] = json.loads(typed(printed[1], "--json").out)
                assert answer["best"]["trial_key"] == key
            asked.add((runtime, limit, key))
            picks.add(key)
    assert len(picks) >= 4

    spec = f"{shlex.quote(str(home / 'sweep.yaml'))} --in-process"
    others = {
        command.split()[1]: command.replace("SPEC", spec)
        for command in page.locator("code").all_text_contents()
    }
    assert others.keys() == {"compare", "nightly", "run"}
    for done in (typed(others["compare"]), typed(others["nightly"])):
        assert done.code == 3 and "is above 1e-09" in done.out + done.err, done
    assert typed(others["run"], "--only", "method=comb").code == 0
    assert not Path("results").exists()

    # The same file has the same width, whoever made it.
    key = page.get_attribute("#trials tbody[data-names*='0.11MB']", "data-trial")
    again = SPEC.partition("gates")[0] + f"methods: [{{method: checkpoint, path: {files[key][0].resolve()}}}]"
    (home / "again.yaml").write_text(again)
    done = quantsweep("run", home / "again.yaml", "--in-process", "--results", home / "results")
    [line] = [line.split() for line in done.out.splitlines() if line.startswith("checkpoint")]
    assert line[2:4] == [figures["max-bits"][key], figures["max-size-mb"][key]]
    page.goto((home / "results/reports/tiny.html").as_uri())
    page.fill("[name=search]", "checkpoint")
    assert column(page, "Stored bits") == [figures["max-bits"][key]] and not texts(page, "#trials .export")
