"""The shipped specs, with tiny random models of the same architectures in place of the real ones."""

from pathlib import Path

import pytest
import yaml

from orchestrator import SweepSpec, run_sweep
from tests.tiny import tiny_model, write_audio

SPECS = Path(__file__).parent.parent / "specs"
GRIDS = {"llama3": ("llama", 2), "phi": ("phi", 2), "tinyllama": ("llama", 1), "whisper": ("whisper", 1)}


@pytest.mark.parametrize("path", sorted(SPECS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_spec_is_valid(path):
    assert SweepSpec.from_file(path).name


@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", GRIDS)
def test_the_method_grid_runs_and_no_row_copies_another(tmp_path, text_file, name, whole):
    arch, recipes = GRIDS[name]
    spec = yaml.safe_load((SPECS / f"{name}.yaml").read_text())
    spec["models"][0]["path"] = str(tiny_model(tmp_path / "model", arch))
    spec["datasets"] = [str(write_audio(tmp_path / "audio", clips=1) if arch == "whisper" else text_file)]
    spec["eval"] = {"window": 64, "max_tokens": 128}
    if not whole:
        spec["methods"][-1] |= {"function": ["cube", "asinh"], "bits": [4]}
        spec["methods"][0] |= {"bits": [5]}
    (tmp_path / "spec.yaml").write_text(yaml.safe_dump(spec))

    rows = run_sweep(SweepSpec.from_file(tmp_path / "spec.yaml"), results=tmp_path / "out", in_process=True)
    assert len(rows) == (1 + 5 + 2 + 19 * 5 * recipes if whole else 1 + 1 + 2 + 2 * recipes)
    assert set(rows["status"]) <= {"ok", "collapsed"}, rows["error"].dropna().tolist()
    # Among hundreds of rows, one of the two times is equal to the clock's last digit by chance.
    assert not rows.duplicated(["time_ms", "prefill_ms"]).any()
    assert rows["wer" if arch == "whisper" else "perplexity"].notna().all()
    assert len((tmp_path / "out/reports" / f"{name}.tsv").read_text().splitlines()) == len(rows) + 1
