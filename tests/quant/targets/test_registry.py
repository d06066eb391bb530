"""One registration is all that a container needs, and no other folder knows it by name."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from quant.targets.base import Conditions, Verdict, noted_causes, read_runs_on
from quant.targets.registry import CONTAINERS, RUNTIMES
from tests.llama_cpp import sample_text, tiny_gguf_model

ROOT = Path(__file__).parents[3]
# Here the same words are the names of a library, a package, a kernel or a key of config.json.
HOMONYMS = {
    ("quant/config/hardware.py", "transformers"),
    ("orchestrator/dispatch/worker.py", "transformers"),
    ("orchestrator/query/changes.py", "transformers"),
    ("orchestrator/report/captions.py", "transformers"),
    ("quant/extras.py", "compressed-tensors"),
    ("quant/formats/kernels/trust.py", "a parser of runs_on"),  # it takes a variant off a kernel's name
    # These three read a checkpoint's `quant_method`.
    ("quant/models/foreign.py", "compressed-tensors"),
    ("quant/models/dequantizing.py", "compressed-tensors"),
    ("quant/models/tensors.py", "compressed-tensors"),
}


def test_no_code_outside_the_targets_names_a_runtime_or_a_container_or_parses_runs_on():
    """Sentences may mention them. A string that is only the name is there to be compared or looked up."""
    names = {*CONTAINERS, *RUNTIMES, *(runtime.title for runtime in RUNTIMES.values())}
    found = set()
    for path in [*ROOT.glob("quant/**/*.py"), *ROOT.glob("orchestrator/**/*.py")]:
        if path.is_relative_to(ROOT / "quant/targets"):
            continue
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            words = [node.value] if isinstance(node, ast.Constant) and node.value in names else []
            if isinstance(node, ast.Call) and ast.unparse(node).endswith(("partition(' (')", "split(' (')")):
                words.append("a parser of runs_on")
            found |= {(path.relative_to(ROOT).as_posix(), word) for word in words}
    assert found - HOMONYMS == set()


@pytest.mark.parametrize(
    ("entry", "conditions", "command"),
    [
        ("llama.cpp", Conditions(), "llama-server -m DIR"),
        ("transformers (bfloat16)", Conditions(dtype="bfloat16"), "transformers serve DIR --dtype bfloat16"),
        (
            "vllm (SM80 to SM90, TP 1/2, --linear-backend humming)",
            Conditions(("SM80 to SM90", "TP 1/2"), ("--linear-backend humming",)),
            "vllm serve DIR --linear-backend humming",
        ),
    ],
)
def test_stored_entries_are_read_written_and_served(entry, conditions, command):
    name = entry.split()[0]
    assert read_runs_on([entry]) == {name: conditions}
    assert Verdict({name: conditions}).runs_on == [entry]
    assert RUNTIMES[name].serve("DIR", conditions) == command.split()


def test_a_stored_row_gives_its_causes():
    cause = "vLLM rejects it, because it fuses model.layers.0.q_proj with a layer that is stored otherwise."
    notes = f"vLLM rounds the scales. {cause} It was not tuned, because vLLM is far."
    assert noted_causes(notes, "vllm") == [cause]
    assert noted_causes(notes, "transformers") == noted_causes(None, "vllm") == []


WITH_A_TOY = """
from quant.targets import registry
from quant.targets.base import Conditions, ContainerInfo, Runtime

runtime = Runtime(
    "toy", "Toy server", "toy-folder", ("toy-serve",), "tests.quant.targets.toy:ToyMenu",
    support=lambda model: Conditions(options=("--gently",)),
)
method = dict(implementation="tests.quant.targets.toy:Toy", settings=frozenset({"rounding", "tune", "target_mb"}))
registry.RUNTIMES["toy"], registry.CONTAINERS["toy-folder"] = runtime, ContainerInfo(
    "toy-folder", "tests.quant.targets.toy:ToyFolder", "toys", (runtime,),
    methods={"toy": method}, origins={"toy": "The usual row is a toy."},
)

from orchestrator import load_results
from quant.config import MethodConfig
from tests.exports import command

assert MethodConfig(method="toy", target_mb=80).params_label == "80MB"
assert command(*"auto model --for toy --data text.txt --only-data --in-process --out pick".split()) == 0
assert command("best", "--for", "toy") == 0
row = load_results("results").query("method == 'toy' and status == 'ok'").iloc[0]
assert list(row.runs_on) == ["toy (--gently)"]
assert command("export", row.trial_id, "again", "--format", "toy-folder") == 0
assert command("verify", "again") == 0
"""


def test_a_registered_container_works_in_every_command(tmp_path):
    tiny_gguf_model(tmp_path / "model", num_hidden_layers=1)
    (tmp_path / "text.txt").write_text(sample_text(0, 12000))
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [sys.executable, "-c", WITH_A_TOY], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    for words in (
        "toy-serve ./pick --gently",
        "--format toy-folder",
        "as its row says",
        "not run under Toy server",
    ):
        assert words in done.stdout
    assert "It is a toy." in (tmp_path / "pick/README.md").read_text()
