import pytest

from orchestrator.cli import main
from tests.orchestrator.sweeps import Sweep


@pytest.fixture
def sweep(tmp_path):
    made = Sweep(tmp_path)
    yield made
    made.close()


@pytest.fixture
def cli(capsys):
    """Runs a command in this process, checks its exit code, and returns what it printed."""

    def run(*arguments, expect=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert ended.value.code == expect, printed
        return printed

    return run


@pytest.fixture
def fake_gpus(tmp_path, monkeypatch):
    """Puts an `nvidia-smi` on the path that prints these lines."""
    program = tmp_path / "bin" / "nvidia-smi"
    program.parent.mkdir()
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(*lines):
        program.write_text("#!/bin/sh\n" + "".join(f"echo '{line}'\n" for line in lines))
        program.chmod(0o755)

    return install


@pytest.fixture(autouse=True)
def own_machine(monkeypatch):
    """No test joins the developer's cluster, or takes a real GPU."""
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
