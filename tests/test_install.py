"""The package as users get it: installed into a clean environment, and run from another folder."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from tests.llama_cpp import tiny_gguf_model

ROOT = Path(__file__).parent.parent


@pytest.fixture
def tmp_path(tmp_path):
    """It is removed at once, since pytest would keep the environment's gigabytes for three runs."""
    with tempfile.TemporaryDirectory(dir=tmp_path) as folder:
        yield Path(folder)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_runs_a_sweep_and_auto(tmp_path, llama_dir, text_file, source):
    def run(*command):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
        subprocess.run(command, cwd=tmp_path, env=environment, check=True)

    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", "--quiet", ROOT, "clone")
        run(sys.executable, "-m", "build", "--wheel", "--outdir", "dist", "clone")
        (requirement,) = tmp_path.glob("dist/*.whl")
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--quiet", "--no-compile", "-c", ROOT / "constraints.txt", requirement)

    spec = {
        "models": [str(llama_dir)],
        "datasets": [str(text_file)],
        "methods": [{"method": "woq", "bits": 4}],
    }
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    run("env/bin/quantsweep", "run", "spec.json", "--workers", "1")
    assert list(pd.read_parquet(tmp_path / "results/trials").status) == ["ok", "ok"]
    run(
        "env/bin/python",
        "-c",
        "from quantsweep import load_results; assert len(load_results('results')) == 2",
    )
    assert list(tmp_path.glob("env/lib/*/site-packages/quantsweep/py.typed"))
    assert "<svg" in (tmp_path / "results/reports/llama.html").read_text()

    tiny_gguf_model(tmp_path / "tiny", dtype="bfloat16")
    for runtime, file in [("llama.cpp", "*.gguf"), ("vllm", "model.safetensors")]:
        run(
            "env/bin/quantsweep",
            "auto",
            "./tiny",
            "--for",
            runtime,
            "--max-size-mb",
            "0.26",
            "--out",
            runtime,
        )
        assert next((tmp_path / runtime).glob(file)).stat().st_size <= 260_000
