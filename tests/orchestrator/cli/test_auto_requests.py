"""`auto` for a memory, for a GPU, and for several sizes."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
import yaml

from benchmarks.llama_cpp import score_file
from benchmarks.llama_server import chat, reported_bytes
from orchestrator.auto import timing
from orchestrator.spec import SweepSpec
from orchestrator.store import read_manifests
from quant.errors import UnsupportedError
from quant.runtime.session import Session
from quant.targets.gguf import llama_cpp_program
from tests.llama_cpp import sample_text, tiny_gguf_model
from tests.orchestrator.cli.test_auto import scored_windows, the_pick
from tests.orchestrator.command import quantsweep

needs_server = pytest.mark.skipif(not llama_cpp_program("llama-server"), reason="needs llama.cpp")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = dict(head_dim=64, num_attention_heads=2, num_hidden_layers=1, max_position_embeddings=4096)
    return tiny_gguf_model(tmp_path_factory.mktemp("auto") / "tiny", "qwen3", dtype="bfloat16", **shape)


@pytest.fixture
def auto(model, tmp_path, monkeypatch):
    """It finds only the programs that a test puts into its folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("notes.txt").write_text(sample_text(words=1200))

    def call(*flags):
        with monkeypatch.context() as patch:
            patch.setenv("QUANTSWEEP_LLAMA_CPP", str(tmp_path))
            given = ["--data", "notes.txt", "--only-data", "--effort", "low", "--in-process", "--out", "out"]
            given += ["--answers", 0] * ("--answers" not in flags)
            return quantsweep("auto", model, *given, *flags)

    return call


@needs_server
def test_it_fits_a_memory_by_quantizing_the_cache_and_the_printed_command_stays_within_it(auto):
    """A 16-bit cache leaves room for under 5 bits a weight, and one in q8_0 for over 7."""
    done = auto("--fit", "0.645MB", "--context", 256)
    assert done.code == 0, done.err
    pick, found, _ = the_pick()
    _, *arguments = shlex.split(done.out.splitlines()[-1])
    assert "--cache-type-v q8_0 --ctx-size 256" in shlex.join(arguments) and pick.params.endswith("kv-q8_0")
    foreseen = float(re.search(r"takes at most (\S+) MB", done.out)[1])
    assert sum(reported_bytes(arguments).values()) / 1e6 <= foreseen <= 0.645
    assert found.raced >= 3 and re.search(r"^raced .*kv-q4_0", done.out, re.M)
    assert "--cache-type-v q8_0 --ctx-size 256" in Path("out/README.md").read_text()
    assert SweepSpec.from_file("out.yaml").search.cache_mb["none"] == 0.132


def test_a_memory_that_nothing_fits_says_what_takes_it(auto):
    done = auto("--fit", "1MB", "--context", 4096)
    assert done.code == 3 and "the smallest KV cache 0.5898 MB" in done.out


@needs_server
def test_several_sizes_are_one_run_and_one_folder_that_is_checked_and_repaired(auto, model, monkeypatch):
    validate, validated = Session.validate, []
    monkeypatch.setattr(Session, "validate", lambda *a: validated.append(a[1].method.method) or validate(*a))
    flags = [word for size in (0.145, 0.001, 0.12, 0.175) for word in ("--max-size-mb", size)]
    done = auto(*(flags := ["--answers", 2, *flags]))
    assert done.code == 0, done.err
    card = Path("out/README.md").read_text()
    files = sorted(Path("out").glob("*.gguf"), key=os.path.getsize)
    assert [each.stat().st_size <= size for each, size in zip(files, (120e3, 145e3, 175e3), strict=True)] == [
        True
    ] * 3
    rows = pd.read_parquet("results/trials").query("status == 'ok'")
    assert sorted(rows.method) == ["base", "gguf", "gguf", "gguf", "imatrix"]
    assert sorted(validated) == ["gguf", "imatrix"]  # only the size that the usual choice competes for
    for file in files:
        line = next(line for line in card.splitlines() if line.startswith(f"| {file.name} |"))
        kl = score_file(file, str(model), scored_windows(model, "out.yaml")).kl
        assert float(re.search(r"(\S+) ±", line)[1]) == pytest.approx(kl, rel=0.01)
    assert re.search(r"^\| identical replies \|  \|( \d of 2 \|){3}$", card, re.M)
    assert "There is no file for 0.001 MB" in card and f"| 250 MB | {files[-1].name} |" in card
    chart = ElementTree.parse(Path("out", re.search(r"!\[.*\]\((.*)\)", card)[1]))
    assert sum(each.get("class") == "mark s0" for each in chart.iter()) == 1 + 3  # with the legend's
    # The server refuses a reply that is not UTF-8, which a random model would give.
    assert chat(shlex.split(done.out.splitlines()[-1])[1:], "ba", 4, grammar="root ::= [a-z]+").isalpha()
    assert [pick.max_size_mb for pick in read_manifests(Path("results"))[-1].picks] == [0.12, 0.145, 0.175]

    again = auto(*flags)
    assert (again.code, again.out, len(validated)) == (0, done.out, 2) and "again" not in again.err
    files[0].unlink()
    assert quantsweep("verify", "out").code == 3
    assert "is missing" in auto(*flags).err and quantsweep("verify", "out").code == 0
    assert "another runtime, limit" in auto(*flags[:-2]).err


def test_a_family_for_a_server_has_a_subfolder_for_each_width_that_it_loads(auto):
    done = auto("--for", "vllm", "--family", "--dry-run")
    sizes = SweepSpec.from_file("out.yaml").search.sizes_mb
    weights = 64 * 128 * 7
    assert [round((size - sizes[-1]) * 8e6 / weights) for size in sizes] == [-6, -5, -4, -3, -2, 0], done.err


@pytest.mark.slow
def test_each_subfolder_is_a_whole_export(auto):
    done = auto("--for", "vllm", "--max-size-mb", 0.23, "--max-size-mb", 0.25)
    assert done.code == 0, done.err
    folders = [path for path in Path("out").iterdir() if path.is_dir()]
    assert len(folders) == 2 and all(quantsweep("verify", each).code == 0 for each in ("out", *folders))
    assert "vLLM needs more for its own buffers" in done.out


@pytest.mark.parametrize(
    ("gpu", "activations"), [("NVIDIA A100-SXM4-80GB", ["int8"]), ("b200", ["fp4", "fp8"])]
)
def test_a_gpu_gets_the_schemes_that_it_speeds_up(auto, gpu, activations):
    assert auto("--for", "vllm", "--gpu", gpu, "--prefer", "throughput", "--dry-run").code == 0
    *fast, usual = yaml.safe_load(Path("out.yaml").read_text())["methods"]
    expected = [(each, cache) for each in activations for cache in (None, "fp8")]
    assert [(each["activations"], each.get("kv_cache")) for each in fast] == expected
    assert usual["method"] == "gptq"


def test_the_fastest_that_is_as_good_as_the_usual_choice_is_exported(auto):
    done = auto("--for", "vllm", "--gpu", "H100", "--prefer", "throughput")
    assert done.code == 0, done.err
    pick, found, _ = the_pick()
    assert found.raced == 5 and "a-" in pick.params and pick.params.endswith("kv-fp8")
    assert json.loads(Path("out/config.json").read_text())["quantization_config"]["kv_cache_scheme"]
    assert "follows from rules, and was not timed" in Path("out/README.md").read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--fit 8", "such as 8GB"),
        ("--fit 0GB", "such as 8GB"),
        ("--fit 8GB --for vllm", "--fit goes with --for llama.cpp"),
        ("--fit 8GB --family", "--fit sets the size"),
        ("--fit 8GB --context 5000", "reads at most 4096 tokens"),
        ("--context 512", "goes with --fit"),
        ("--family --max-kl 0.1", "leave out --max-kl"),
        ("--max-bits 4 --max-bits nan", "above 0"),
        ("--gpu H100", "go with --for vllm or sglang"),
        ("--for vllm --prefer throughput", "name it"),
        ("--for vllm --gpu Voodoo", "such as SM90"),
        ("--for vllm --gpu T4", "needs SM80+"),
    ],
)
def test_what_cannot_be_asked_is_refused(auto, flags, message):
    done = auto(*flags.split())
    assert (done.code, os.listdir()) == (2, ["notes.txt"]) and message in done.err.splitlines()[-1]


def test_llama_bench_gets_the_runs_threads_and_no_time_from_a_busy_machine_is_kept(auto, monkeypatch):
    bench, figures = Path("llama-bench"), {"avg_ts": 4321, "gpu_info": "", "cpu_info": "a CPU"}
    bench.write_text(f"#!/bin/sh\necho \"$@\" >> called\necho '{json.dumps([figures] * 2)}'\n")
    bench.chmod(0o755)

    def card(*flags):
        assert auto("--max-size-mb", 0.12, *flags).code == 0
        text = Path("out/README.md").read_text()
        next(Path("out").glob("*.gguf")).unlink()
        return text

    assert "4,321" not in card("--no-timing") and not Path("called").exists()
    monkeypatch.setattr(timing, "_others_seconds", iter([0.0, 1e6, *[0.0] * 9]).__next__)
    assert "4,321" not in card() and "4,321" in card()
    assert all(
        f" -t {the_pick()[0].threads:.0f} " in line for line in Path("called").read_text().splitlines()
    )


def test_only_the_work_of_others_makes_a_machine_busy(monkeypatch):
    """The machine's counters are replaced by those of our children, so that the true load plays no part."""
    others = 0.0
    counters = lambda: type("Times", (), {"user": sum(os.times()[:4]) + others})  # noqa: E731
    monkeypatch.setattr(timing.psutil, "cpu_times", counters)
    with timing.undisturbed():
        subprocess.run(
            [sys.executable, "-c", "import time\nwhile time.process_time() < 0.3: pass"], check=True
        )
    with pytest.raises(UnsupportedError, match="cores busy"), timing.undisturbed():
        others += 100
