"""The last commit as users get it: installed from a wheel or from git, and run from another folder."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pandas as pd
import pytest

from tests.llama_cpp import tiny_gguf_model
from tests.manual import ROOT, arguments_of_quantsweep, blocks, shell_lines

SMOL = "HuggingFaceTB/SmolLM2-135M"
PACKAGES = ("quant", "orchestrator", "quantsweep")
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["wheel", "git", "clean"])
def installed(request, tmp_path_factory):
    """An environment with the package. Only the `clean` one installs its dependencies, and so needs an index."""
    with tempfile.TemporaryDirectory(
        dir=tmp_path_factory.getbasetemp()
    ) as name:  # pytest would keep gigabytes
        folder, requirement = Path(name), f"git+{ROOT.as_uri()}"
        if request.param != "git":
            run(folder, "git", "clone", "--quiet", ROOT, "clone")
            run(folder, sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", "clone")
            (requirement,) = folder.glob("dist/*.whl")
            shutil.rmtree(folder / "clone")
        run(folder, sys.executable, "-m", "venv", "--without-pip", "env")
        options = ["-c", ROOT / "constraints.txt"]
        if request.param != "clean":
            # A folder that a .pth file names has its own .pth files ignored, and so the editable install.
            (packages,) = folder.glob("env/lib/*/site-packages")
            (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
            options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed"]
        pip = [sys.executable, "-m", "pip", "--python", "env/bin/python"]
        run(folder, *pip, "install", "--quiet", "--no-compile", *options, requirement)
        yield folder / "env"


def run(folder, *command):
    """Returns what it printed."""
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith(("PYTHON", "RAY_ADDRESS"))
    }
    environment["HF_HUB_OFFLINE"] = "1"
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{shlex.join(map(str, command))}\n{done.stdout}{done.stderr}"
    return done.stdout


def test_an_install_has_every_file_of_the_packages_and_imports_them(installed, tmp_path):
    (packages,) = installed.glob("lib/*/site-packages")
    tracked = run(ROOT, "git", "ls-tree", "-r", "--name-only", "HEAD", *PACKAGES).splitlines()
    assert any(name.endswith(".js") for name in tracked)
    assert [name for name in tracked if not (packages / name).is_file()] == []
    code = f"import importlib.util as u; print(*(u.find_spec(name).origin for name in {PACKAGES}), sep='\\n')"
    found = run(tmp_path, installed / "bin/python", "-c", code).splitlines()
    assert found == [str(packages / name / "__init__.py") for name in PACKAGES]
    assert run(tmp_path, installed / "bin/quantsweep", "--version").startswith("quantsweep ")


def test_the_readmes_commands_work(installed, tmp_path):
    """A folder that is named like the README's model is found before the Hub is asked."""
    tiny_gguf_model(tmp_path / SMOL, num_hidden_layers=1, max_position_embeddings=512, dtype="bfloat16")
    # The user's crontab and the Hub are left alone.
    added = {"schedule": ["--crontab", "crontab"], "publish": ["--dry-run"], "run": ["--workers", "1"]}

    def quantsweep(*words):
        return run(tmp_path, installed / "bin/quantsweep", *words, *added.get(words[0], []))

    lines = (words for _, block in blocks("README.md", "sh") for words in shell_lines(block))
    printed = {words[0]: quantsweep(*words) for words in filter(None, map(arguments_of_quantsweep, lines))}
    assert printed.keys() >= {"auto", "init", "run", "best", "schedule"}

    file = next(tmp_path.glob("*/*.gguf"))
    assert file.name in printed["auto"]
    assert file.name in quantsweep("publish", file.parent, "me/tiny")
    assert set(pd.read_parquet(tmp_path / "results/trials").status) <= {"ok", "pruned"}
    (line,) = (line for line in printed["best"].splitlines() if "quantsweep export" in line)
    assert "Wrote" in quantsweep(*shlex.split(line.partition("quantsweep ")[2]))
    page = (tmp_path / "results/reports/SmolLM2-135M.html").read_text()
    assert "<svg" in page and "<script" in page
    assert str(installed) in (tmp_path / "crontab").read_text()
