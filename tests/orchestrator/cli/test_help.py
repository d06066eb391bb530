"""Help and shell completion."""

import os
import re
import shutil
import subprocess
import sys

import pytest
from typer.main import get_command

from orchestrator.cli import build_app
from tests.orchestrator.command import quantsweep


def commands(command=None, path=()):
    command = command or get_command(build_app())
    yield path
    for name, below in getattr(command, "commands", {}).items():
        yield from commands(below, (*path, name))


@pytest.mark.parametrize("path", list(commands()), ids=" ".join)
def test_every_command_takes_h(path):
    done = quantsweep(*path, "-h")
    assert done.code == 0
    assert " ".join(["Usage: quantsweep", *path]) in re.sub(r"\x1b\[[\d;]*m", "", done.out)


def test_every_command_has_a_heading_in_the_help():
    assert all(command.rich_help_panel for command in get_command(build_app()).commands.values())


@pytest.fixture
def shell(tmp_path):
    """Runs a script in a shell whose `quantsweep` is this checkout's, and fails on any heavy import."""
    heavy = ["torch", "ray", "transformers", "pandas", "pyarrow", "numpy"]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({heavy})); from orchestrator.cli import main; main()"
    )
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/quantsweep").write_text(f"#!{sys.executable}\n{code}\n")
    (tmp_path / "bin/quantsweep").chmod(0o755)
    (tmp_path / "sweep.yaml").touch()
    env = os.environ | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)

    def run(name, script):
        if not shutil.which(name):
            pytest.skip(f"needs {name}")
        done = subprocess.run([name, "-c", script], env=env, cwd=tmp_path, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return [line.partition("\t")[0] for line in done.stdout.splitlines()]

    return run


def test_bash_completes_commands_flags_and_methods(shell):
    offered = shell(
        "bash",
        """quantsweep --install-completion > /dev/null; source ~/.bashrc
        tab() {
            COMP_WORDS=(quantsweep "$@") COMP_CWORD=$#
            _quantsweep_completion quantsweep; echo "${COMPREPLY[*]}"
        }
        tab sche; tab best --max-k; tab run --method g""",
    )
    assert offered == ["schema schedule", "--max-kl", "gptq gguf"]


def test_fish_completes_flags_and_files(shell):
    script = "quantsweep --show-completion | source; complete -C 'quantsweep run --in'; complete -C 'quantsweep run sw'"
    assert shell("fish", script) == ["--in-process", "sweep.yaml"]
