"""`best` denies nothing that another setting answers, and gives the real cause of a refusal."""

import json
import shlex

import pytest

from tests.exports import sweep
from tests.orchestrator.query.test_shipping import VLLM, best, filed, without_bits
from tests.orchestrator.rows import comb, row, store_run

OLDER = "window64_float32_Test-CPU"


@pytest.fixture
def results(tmp_path):
    store_run(tmp_path, [filed(row(bits=5, dataset="chats", window=32), 120.0, VLLM)])
    older = [row(bits=8, dataset="chats", window=64), row(bits=3, window=64)]
    store_run(tmp_path, [filed(each, 100.0, VLLM) for each in older], night=1)
    store_run(tmp_path, [filed(comb(bits=6), 130.0)], night=2)
    return tmp_path


def test_a_dataset_is_answered_by_the_newest_setting_that_has_it(results):
    (answer,) = json.loads(best(results, "--dataset", "chats", "--json").out)
    assert (answer["settings"], answer["best"]["bits"], answer["remarks"]) == ([OLDER], 8, [])
    assert "was not scored on 'chat'; did you mean 'chats'" in best(results, "--dataset", "chat").err
    done = best(results)
    assert done.code == 0 and "Ship comb" in done.out and f"--dataset chats --setting {OLDER}" in done.err


def test_a_setting_without_the_dataset_names_those_that_have_it(results):
    done = best(results, "--dataset", "text", "--setting", "window32_float32_Test-CPU")
    assert done.code == 2 and OLDER in done.err and "not scored" not in done.err


def test_an_older_setting_does_not_hide_that_the_model_has_changed(results):
    store_run(results, [row(checkpoint="b")], night=3)
    assert "measured on an older checkpoint" in best(results, "--dataset", "chats").out


@pytest.mark.parametrize("question", [("--for", "vllm"), ("--max-bits", 4)])
def test_a_refusal_gives_the_options_under_which_there_is_an_answer(results, question):
    done = best(results, "--dataset", "text", *question)
    assert done.code == 2
    assert "Ship woq, 3 bits" in best(results, *question, *shlex.split(done.err.split(": add ")[1])).out
    assert "Another setting" not in best(results, "--max-bits", 2).err


def test_gptq_that_cannot_be_exported_is_not_advised(tmp_path, gpt2_dir):
    sweep(tmp_path, gpt2_dir, {"method": "gptq", "bits": 4})
    for runtime in ("vllm", "transformers"):
        done = best(tmp_path / "results", "--for", runtime)
        assert done.code == 2 and "gptq, 4 bits: " in done.err and "is not an nn.Linear" in done.err
        assert "sweep an entry" not in done.err
    assert (
        "is not an nn.Linear" in (tmp_path / "results/reports/gpt2.html").read_text().split("All trials")[0]
    )


REJECTED = "It was slow, because of x. vLLM rejects it, because it does not serve Mpt. It was late."


@pytest.mark.parametrize(
    ("runtime", "made", "told"),
    [
        (
            "vllm",
            filed(row(), 1.0, notes=REJECTED),
            "bits: vLLM rejects it, because it does not serve Mpt.\n",
        ),
        ("transformers", filed(row(), 1.0, notes=REJECTED), "sweep an entry such as {method: gptq, bits"),
        ("vllm", row("gptq", status="failed", error="out of memory"), "is failed (out of memory)"),
        ("vllm", filed(row("gptq", checkpoint="old"), 1.0, VLLM), "measured on an older checkpoint"),
        ("llama.cpp", without_bits("gguf", 1.0, 0.1, type="Q4_0") | {"status": "skipped"}, "is skipped"),
    ],
)
def test_a_runtime_without_trials_is_told_why(tmp_path, runtime, made, told):
    store_run(tmp_path, [made, filed(comb(), 1.0)])
    done = best(tmp_path, "--for", runtime)
    assert done.code == 2 and told in done.err and ("sweep an" in done.err) == ("sweep an" in told)
