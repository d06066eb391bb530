"""`run` and `plan` with flags instead of a spec."""

import json
import shlex
import shutil
from pathlib import Path

import pytest

from quantsweep import load_results
from tests.orchestrator.command import quantsweep


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, llama_dir, text_file):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(llama_dir, "my model")
    shutil.copy(text_file, "notes.txt")


def planned(*arguments):
    done = quantsweep("plan", *arguments, "--json")
    assert done.code == 0, done.err
    return [trial["trial_id"] for trial in json.loads(done.out)["trials"]]


@pytest.mark.parametrize(
    "flags, methods, trials",
    [
        ("--method woq,bits=4,8 --method NF4", "[{method: woq, bits: [4, 8]}, nf4]", 4),
        ("--method woq --method nf4 --method fp8 --bits 3", "[{method: woq, bits: 3}, nf4, fp8]", 4),
        ("--method nf4 --bits 4", "nf4", 2),
        ("--method woq,gptq --bits 3,4 --bits 8", "{method: [woq, gptq], bits: [3, 4, 8]}", 7),
        (
            "--method 'method=woq, Bits=4, group-size=none,32'",
            "{method: woq, bits: 4, group_size: [null, 32]}",
            3,
        ),
        (
            "--method 'comb,function=log(sin),weighted=true' --method woq,target_bits=4.5 --bits 4",
            "[{method: comb, function: log(sin), weighted: true, bits: 4}, {method: woq, target_bits: 4.5}]",
            3,
        ),
        (
            "--method fp8,bits=8,activations=none,fp8 --method woq --bits 4",
            "[{method: fp8, activations: [none, fp8]}, {method: woq, bits: 4}]",
            4,
        ),
    ],
)
def test_flags_give_the_trials_of_the_equal_spec(flags, methods, trials):
    head = "models: [./my model]\ndatasets: [notes.txt]\neval: {window: 32, max_tokens: 64}\n"
    Path("equal.yaml").write_text(f"{head}methods: {methods}")
    ids = planned(*shlex.split(f"--model 'my model' --data notes.txt --window 32 --max-tokens 64 {flags}"))
    assert ids == planned("equal.yaml")
    assert len(set(ids)) == trials


def test_a_run_by_flags_scores_pydoc_and_stores_rows_that_a_spec_reuses():
    flags = ["--model", "my model", "--method", "woq,bits=8", "--max-tokens", 128]
    assert quantsweep("run", *flags, "--in-process").code == 0
    rows = load_results("results")
    assert sorted(zip(rows.dataset, rows.method, rows.status, strict=True)) == [
        ("pydoc", "base", "ok"),
        ("pydoc", "woq", "ok"),
    ]
    assert set(rows.sweep) == {"command-line"}
    spec = "{models: my model, datasets: pydoc, eval: {max_tokens: 128}, methods: {method: woq, bits: 8}}"
    Path("equal.yaml").write_text(spec)
    assert "2 stored, 0 to run" in quantsweep("plan", "equal.yaml").out


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("", "quantsweep init"),
        ("--model phi", "both --model and --method"),
        ("notes.txt --window 0 --bits 4", "does not go with --bits, --window; edit the spec"),
        ("'my model' --method nf4", "write --model 'my model'"),
        ("'my model'", "write --model 'my model' and name a --method"),
        ("owner/Model-1.5B", "write --model owner/Model-1.5B"),
        ("lost.yaml", "cannot read the spec lost.yaml: No such file"),
        ("--model phi --method wok --bits 4", "did you mean 'woq'"),
        ("--model phi --method woq", "woq needs bits"),
        ("--model phi --method woq,bit=4", "did you mean 'bits'"),
        ("--model phi --method woq:bits=4", "as in woq,bits=4,8"),
        ("--model phi --method 'woq bits=4'", "as in woq,bits=4,8"),
        ("--model phi --method fp8 --bits 4", "fp8 does 8 bits"),
        ("--model phi --method woq --bits 9", "did you mean 8"),
        ("--model phi --method woq,bits=4 --bits 8", "--bits is for methods"),
        ("--model phi --method gguf,type=Q4_0 --bits 8", "--bits is for methods"),
        ("--model phi --method nf4,options=1,options.a=2", "options.NAME=VALUE"),
        ("--model phi --method ''", "methods[0].method"),
        ("--model phi --method nf4 --data note.txt", "did you mean 'notes.txt'"),
        ("--model phi --method nf4 --max-tokens 0", "must be at least 2"),
    ],
)
def test_bad_flags_exit_2_with_their_cause(flags, cause):
    done = quantsweep("run", *shlex.split(flags))
    assert done.code == 2 and cause in done.err
    assert not Path("results").exists()
