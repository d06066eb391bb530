"""A second `auto` gives no stale answer, whatever has changed since the first."""

import json
import os
import random
import re
import shlex
import shutil
import sys
import time
from datetime import datetime, timedelta
from pathlib import Path

import gguf
import pytest
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.llama_cpp import read_back, score
from orchestrator.store import read_manifests
from quant.models.files import RECEIPT
from quant.targets.gguf import llama_cpp_program, writer
from tests.llama_cpp import load_model, sample_text, tiny_gguf_model
from tests.orchestrator.cli.test_auto import scored_windows
from tests.orchestrator.command import quantsweep

MODEL, LIMIT = Path("model"), 110_000


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """A model, its data, and of llama.cpp only the program that checks a file."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    tiny_gguf_model(MODEL, dtype="bfloat16", num_hidden_layers=1)
    (MODEL / "chat_template.jinja").write_text("{{ messages }}")
    (MODEL / "LICENSE").write_text("Free.")
    Path("notes.txt").write_text(sample_text(words=1200))
    if program := llama_cpp_program("llama-perplexity"):
        Path("llama-perplexity").symlink_to(program)
    monkeypatch.setenv("QUANTSWEEP_LLAMA_CPP", str(tmp_path))


def auto(out="out", *flags):
    flags = ["--max-size-mb", LIMIT / 1e6, "--effort", "low", "--in-process", "--out", out, *flags]
    return quantsweep("auto", "./model", "--data", "notes.txt", "--only-data", *flags)


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def put(path, content):
    """A file that is replaced keeps its time, as after `cp -p`."""
    stat = path.stat() if path.exists() else None
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    if stat:
        os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))


def put_json(path, **fields):
    put(path, json.dumps(json.loads(path.read_text()) | fields))


def shift_the_clock(monkeypatch, days):
    class AnyDatetime(type):
        def __instancecheck__(cls, value):
            return isinstance(value, datetime)

    class Shifted(datetime, metaclass=AnyDatetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) + timedelta(days)

    monkeypatch.setattr(time, "time", lambda: time.time_ns() / 1e9 + 86400 * days)
    for name, module in list(sys.modules.items()):
        if name.startswith("orchestrator.") and isinstance(vars(module).get("datetime"), type):
            monkeypatch.setattr(module, "datetime", Shifted)


def change_the_weights(rng, out):
    tensors = {name: tensor.clone() for name, tensor in load_file(MODEL / "model.safetensors").items()}
    tensors[rng.choice([name for name in sorted(tensors) if "proj" in name])].neg_()
    save_file(tensors, "new.safetensors", {"format": "pt"})
    put(MODEL / "model.safetensors", Path("new.safetensors").read_bytes())


def flip_a_bit(rng, path):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    put(path, bytes(content))


def the_file(out):
    return next(out.glob("*.gguf"))


def any_file(rng, out):
    return rng.choice(sorted(path for path in out.iterdir() if path.is_file()))


OF_THE_INPUTS = {
    "weights": change_the_weights,
    "config": lambda rng, out: put_json(MODEL / "config.json", rms_norm_eps=rng.uniform(0.01, 0.1)),
    "tokenizer": lambda rng, out: put_json(MODEL / "tokenizer_config.json", eos_token="<|im_end|>"),
    "generation": lambda rng, out: put_json(
        MODEL / "generation_config.json", eos_token_id=[rng.randrange(600)]
    ),
    "template": lambda rng, out: put(MODEL / "chat_template.jinja", "x" * rng.randint(3000, 6000)),
    "named template": lambda rng, out: put(
        MODEL / "additional_chat_templates/tools.jinja", str(rng.random())
    ),
    "licence": lambda rng, out: put(MODEL / "LICENSE", str(rng.random())),
    "data": lambda rng, out: put(Path("notes.txt"), sample_text(rng.random(), words=1200)),
}
OF_THE_EXPORT = {
    "flipped weights": lambda rng, out: flip_a_bit(rng, the_file(out)),
    "cut weights": lambda rng, out: os.truncate(the_file(out), rng.randrange(LIMIT // 2)),
    "no weights": lambda rng, out: the_file(out).unlink(),
    "other weights": lambda rng, out: put(out / "a.gguf", "mine"),
    "flipped receipt": lambda rng, out: flip_a_bit(rng, out / RECEIPT),
    "no receipt": lambda rng, out: (out / RECEIPT).unlink(),
    "flipped file": lambda rng, out: flip_a_bit(rng, any_file(rng, out)),
    "missing file": lambda rng, out: any_file(rng, out).unlink(),
}


def assert_true_today(done, out):
    """Holds the announced file against today's model and data, with code that the export does not share."""
    assert done.code == 0, done.err
    file = Path(shlex.split(done.out.splitlines()[-1])[-1])
    assert file.stat().st_size <= LIMIT and f"take {file.stat().st_size:,} bytes, as its row says" in done.out
    assert (out / "LICENSE").read_text() == (MODEL / "LICENSE").read_text()
    fields = {name: field.contents() for name, field in gguf.GGUFReader(file).fields.items()}
    tokenizer, config = transformers.AutoTokenizer.from_pretrained(MODEL), load_model(MODEL).config
    templates = tokenizer.chat_template
    for name, text in (templates if isinstance(templates, dict) else {"default": templates}).items():
        assert fields[f"tokenizer.chat_template.{name}".removesuffix(".default")] == text
    (end,) = transformers.GenerationConfig.from_pretrained(MODEL).eos_token_id
    assert fields["tokenizer.ggml.eos_token_id"] == tokenizer.eos_token_id
    assert fields.get("tokenizer.ggml.eot_token_id") == end
    assert fields["llama.attention.layer_norm_rms_epsilon"] == pytest.approx(config.rms_norm_eps)
    windows = scored_windows(MODEL, re.search(r"The spec is in (.*)\.", done.err)[1])
    kl = score(load_model(MODEL), read_back(file, str(MODEL)), windows).kl
    assert float(re.search(r"at a KL of (\S+)\. ", done.out)[1]) == pytest.approx(kl, rel=2e-3)
    return file.read_bytes()


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_random_changes_between_two_commands_leave_no_stale_answer(monkeypatch, seed):
    rng, out = random.Random(seed), Path("out")
    put_json(MODEL / "generation_config.json", eos_token_id=[7])
    written = assert_true_today(auto(out), out)
    changes = OF_THE_INPUTS | OF_THE_EXPORT
    for step, first in enumerate(rng.sample(sorted(changes), len(changes))):
        others = sorted(OF_THE_EXPORT) if first in OF_THE_INPUTS else []
        names = [first, *rng.sample(others, rng.randrange(2) if others else 0)]
        for name in names:
            changes[name](rng, out)
        shift_the_clock(monkeypatch, rng.choice([-400, -1, 0, 1, 400]))
        print(step, names)
        before, runs, done = contents(out), len(read_manifests(Path("results"))), auto(out)
        if done.code == 2:
            assert (contents(out), len(read_manifests(Path("results")))) == (before, runs), done.err
            assert first in OF_THE_INPUTS or "receipt" in first or first == "flipped file"
            done = auto(out := Path(f"out{step}"))
        earlier, written = written, assert_true_today(done, out)
        assert first in OF_THE_INPUTS or written == earlier
        Path(out, "a.gguf").unlink(missing_ok=True)


def test_it_repairs_its_folder_keeps_what_a_user_put_there_and_refuses_another_search_at_once():
    assert auto().code == 0
    whole = contents("out")
    put(Path("out/README.md"), "My card.")
    put(Path("out/notes.md"), "My notes.")
    again = auto()
    assert again.code == 0 and "again" not in again.err and Path("out/README.md").read_text() == "My card."

    os.truncate(the_file(Path("out")), 1000)
    repaired = auto()
    assert repaired.code == 0 and "has 1,000 bytes" in repaired.err
    assert contents("out") == whole | {"notes.md": b"My notes."}
    assert contents("out/replaced-1") == {"README.md": b"My card."}

    Path("out", RECEIPT).unlink()
    assert "no receipt" in auto().err and contents("out") == whole | {"notes.md": b"My notes."}

    shutil.rmtree("results")
    assert "another runtime, limit or effort" in auto("out", "--max-kl", 1).err
    put(Path("notes.txt"), sample_text(1, words=1200))
    assert "chosen on other data" in auto().err
    Path("out", RECEIPT).unlink()
    assert "exists already" in auto().err and not Path("results").exists()


def test_a_file_that_llama_cpp_runs_otherwise_is_not_announced(monkeypatch):
    if not llama_cpp_program("llama-perplexity"):
        pytest.skip("needs llama.cpp")
    file_bytes = writer._file_bytes

    def misplaced(tensor, *rest):
        return file_bytes(tensor, *rest)[:: -1 if "attn_q" in tensor.name else 1].copy()

    monkeypatch.setattr(writer, "_file_bytes", misplaced)
    done = auto()
    assert (done.code, done.out, Path("out").exists()) == (3, "", False)
    assert "its predictions are not the scored model's" in done.err


def test_a_full_disk_is_refused_before_the_search(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    done = auto()
    assert done.code == 2 and "MB free" in done.err and not Path("results").exists()


def test_a_model_with_code_of_its_own_is_told_the_flag():
    put_json(MODEL / "config.json", model_type="mine", auto_map={"AutoConfig": "mine.Config"})
    put(MODEL / "mine.py", "raise SystemExit")
    done = auto()
    assert done.code == 2 and done.err.endswith("pass --trust-remote-code\n")


def test_it_has_each_flag_that_the_errors_of_a_run_advise():
    from typer.main import get_command

    import orchestrator
    from orchestrator.cli import build_app

    own = {flag for option in get_command(build_app()).commands["auto"].params for flag in option.opts}
    root = Path(orchestrator.__file__).parent
    text = "".join(
        path.read_text() for name in ("auto", "cluster", "dispatch") for path in (root / name).glob("*.py")
    )
    advised = set(re.findall(r"\b(?:with|add|pass|lower|give|out) (--[a-z-]+)", text))
    assert "--wait" in advised and advised <= own
