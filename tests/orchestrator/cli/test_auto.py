import json
import os
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
import yaml

from benchmarks.llama_cpp import read_back, score, score_file
from orchestrator.auto.effort import EFFORTS
from orchestrator.spec import SweepSpec
from orchestrator.store import read_manifests
from quant.config.gguf_types import GRID_MIXES, GRID_TYPES
from quant.data.prompts import CALIBRATED, UNSEEN
from quant.errors import InputError
from quant.models.files import RECEIPT
from quant.runtime.session import Session
from tests.llama_cpp import load_model, run, sample_text, tiny_gguf_model
from tests.orchestrator.command import quantsweep
from tests.tiny import CHAT_TEMPLATE, tiny_chats, tiny_model, write_chats


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_gguf_model(tmp_path_factory.mktemp("auto") / "tiny", dtype="bfloat16", num_hidden_layers=1)


@pytest.fixture
def auto(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("notes.txt").write_text(sample_text(words=4000))

    def call(*flags, model=model, data="notes.txt", timed=False, blend=False):
        flags = (*(["--data", data, *["--only-data"] * (not blend)] if data else []), *flags)
        with monkeypatch.context() as patch:
            patch.setattr("orchestrator.auto.timing._others_seconds", lambda: 0.0)  # as on an idle machine
            if not timed:
                patch.setenv("QUANTSWEEP_LLAMA_CPP", str(tmp_path))
            return quantsweep("auto", model, "--effort", "low", "--in-process", *flags)

    return call


def the_pick():
    manifest = read_manifests(Path("results"))[-1]
    rows = pd.read_parquet("results/trials").query("status == 'ok'").set_index("trial_id")
    return rows.loc[manifest.picks[0].finalists[0].trial_id], manifest.picks[0], rows


def scored_windows(model, spec_path):
    """The windows that a saved spec scores."""
    from orchestrator.planning.plan import make_plan

    spec = SweepSpec.from_file(spec_path)
    (corpus,) = make_plan(spec).corpora.values()
    ids = transformers.AutoTokenizer.from_pretrained(model)(corpus.scored.text)["input_ids"]
    return torch.tensor(ids[: spec.eval.max_tokens]).unfold(0, spec.eval.window, spec.eval.window)


@pytest.mark.parametrize("runtime", ["llama.cpp", pytest.param("vllm", marks=pytest.mark.slow)])
def test_effort_max_fits_the_candidates_in_sequence_and_leaves_the_usual_choice_alone(
    auto, monkeypatch, runtime
):
    small = replace(
        EFFORTS["low"], tune=2, finalists=1, quick=False, screen=1.01, in_sequence=EFFORTS["max"].in_sequence
    )
    monkeypatch.setitem(EFFORTS, "max", small)
    done = auto(
        "--effort",
        "max",
        "--for",
        runtime,
        "--max-bits",
        "7",
        "--answers",
        "0",
        "--dtype",
        "float32",
        "--out",
        "out",
    )
    assert done.code == 0, done.err
    pick, _, rows = the_pick()
    assert "_seq_guided" in pick.params
    assert sum("seq" not in params for params in rows.params) == 2  # the original and the usual choice
    assert any(entry.get("reallocate") for entry in yaml.safe_load(Path("out.yaml").read_text())["methods"])


@pytest.mark.parametrize(
    ("effort", "entry", "bits", "wanted"),
    [
        ("low", {"method": "gguf", "target_mb": 1}, 4.5, {}),
        ("low", {"method": "gguf", "target_mb": 1}, 2.8, {"tune": [0, 16]}),
        ("high", {"method": "gguf", "target_mb": 1}, 4.5, {"tune": [0, 128]}),
        (
            "max",
            {"method": "gguf", "type": "Q4_0"},
            4.5,
            {"sequential": True, "guided": True, "tune": [0, 512]},
        ),
        ("max", {"method": "fp8"}, 8, {"sequential": True, "guided": True}),
    ],
)
def test_an_effort_adds_only_the_steps_that_a_candidate_takes(effort, entry, bits, wanted):
    assert EFFORTS[effort].settings(entry, bits) == wanted


def test_by_default_it_writes_a_gguf_that_beats_the_usual_one_and_llama_cpp_runs_it(auto, model):
    done = auto("--out", "my, $file", timed=True)
    assert done.code == 0, done.err
    (file,) = Path("my, $file").glob("*.gguf")
    pick, _, rows = the_pick()
    usual = rows.query("method == 'llama_quantize'").iloc[0]
    assert file.stat().st_size == round(pick.file_size_mb * 1e6) <= usual.file_size_mb * 1e6 + 1000
    assert pick.kl_divergence < usual.kl_divergence
    scored = scored_windows(model, "my, $file.yaml")
    assert score_file(file, str(model), scored).kl == pytest.approx(pick.kl_divergence, rel=1e-3)
    assert done.err.index("takes about") < done.err.index("running on")
    assert "again" not in done.err
    assert shlex.split(done.out.splitlines()[-1]) == ["llama-server", "-m", f"./{file}"]
    card = (file.parent / "README.md").read_text()
    for role in ("pick", "usual", "original"):
        line = next(line for line in done.out.splitlines() if line.startswith(role))
        cells = next(each for each in card.splitlines() if each.startswith(f"| {role} |"))
        assert cells.replace("|", " ").split() == line.split()
    assert sorted(path.name for path in file.parent.iterdir()) == [
        "Modelfile",
        "README.md",
        RECEIPT,
        file.name,
    ]
    assert "Under llama.cpp its predictions are the scored model's" in done.out
    run("llama-completion", "-m", file, "-p", "ba", "-n", 4, "-no-cnv")
    assert "output tok/s" in done.out and "output tok/s" in card
    smaller, larger = re.search(r"other sizes is about (\S+) times .*, and (\S+) times", card).groups()
    assert float(smaller) > 2 and float(larger) < 0.5 and "LoRA adapter of the original does not fit" in card


@pytest.mark.parametrize("data", [None, "notes.txt"])
def test_it_gives_the_kl_of_each_kind_of_text_on_the_terminal_and_in_the_card(auto, data):
    done = auto("--out", "small", data=data, blend=True)
    assert done.code == 0, done.err
    pick, _, rows = the_pick()
    usual, card = rows.query("method == 'imatrix'").iloc[0], Path("small/README.md").read_text()
    assert [each["kind"] for each in pick.kl_by_kind] == [*["own"] * bool(data), *CALIBRATED, *UNSEEN]
    for ours, theirs in zip(pick.kl_by_kind, usual.kl_by_kind, strict=True):
        line = next(line for line in done.out.splitlines() if line.startswith(f"{ours['kind']} "))
        shown = [float(figure) for figure in re.findall(r"(\S+) ±", line)]
        assert (shown[0], shown[-1]) == pytest.approx((ours["kl"], theirs["kl"]), rel=0.01)
        assert any(each.replace("|", " ").split() == line.split() for each in card.splitlines())


def test_above_low_effort_it_tunes_its_finalists_and_measures_other_sizes(auto):
    assert auto("--effort", "medium", "--out", "small", "--dry-run").code == 0
    spec = yaml.safe_load(Path("small.yaml").read_text())
    assert [entry["method"] for entry in spec["methods"] if "tune" not in entry] == ["imatrix"]
    assert len(spec["search"]["keep"]) == 3 and "trust_forecast" not in spec["search"]


def test_too_few_chats_are_refused_before_the_search_unless_they_are_blended(auto, tmp_path):
    chatty = tiny_model(tmp_path / "chatty", chat_template=CHAT_TEMPLATE)
    write_chats("chats.jsonl", tiny_chats(count=10))
    flags = ["--for", "transformers", "--max-size-mb", 100]
    done = auto(*flags, model=chatty, data="chats.jsonl")
    assert (done.code, Path("results").exists()) == (2, False) and "leave out --only-data" in done.err
    assert auto(*flags, model=chatty, data="chats.jsonl", blend=True).code == 0


def test_for_sglang_it_mixes_only_4_and_8_bits(auto, tmp_path):
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
    wide = tiny_gguf_model(tmp_path / "wide", dtype="bfloat16", **shape)
    done = auto("--for", "SGLang", "--max-size-mb", 0.49, "--out", "served", model=wide)
    assert done.code == 0, done.err
    groups = json.loads(Path("served/config.json").read_text())["quantization_config"]["config_groups"]
    assert {(g["weights"]["num_bits"], g["weights"]["symmetric"]) for g in groups.values()} == {
        (4, True),
        (8, True),
    }
    assert done.out.endswith("sglang serve ./served\n") and "not run under vLLM or SGLang" in done.out
    assert "sglang serve path/to/this/folder" in Path("served/README.md").read_text()
    assert "--format compressed-tensors" in quantsweep("best", "--for", "sglang").out


def test_for_vllm_it_writes_a_folder_within_the_size_that_transformers_loads(auto, model):
    done = auto("--for", "vLLM", "--max-size-mb", 0.213)
    assert done.code == 0, done.err
    folder, (pick, _, rows) = Path("tiny-vllm-0.213MB"), the_pick()
    assert 0.208e6 < (folder / "model.safetensors").stat().st_size <= 0.213e6
    found = score(load_model(model), load_model(folder), scored_windows(model, f"{folder}.yaml"))
    assert found.kl == pytest.approx(pick.kl_divergence, rel=0.01)
    assert done.out.endswith(f"vllm serve ./{folder}\n")
    assert (
        "Under transformers its predictions are the scored" in done.out and "not run under vLLM" in done.out
    )
    assert "gptq" in set(rows.method) and "W4A16 with GPTQ" in done.out


def test_it_resumes_after_an_interrupt_and_then_has_nothing_left_to_do(auto, monkeypatch):
    validate, asked = Session.validate, []

    def counted(session, trial, *arguments):
        if len(asked) == 1 and not Path("interrupted").exists():
            Path("interrupted").touch()
            raise KeyboardInterrupt
        asked.append(trial.trial_id)
        return validate(session, trial, *arguments)

    monkeypatch.setattr(Session, "validate", counted)
    flags = ["--max-kl", 0.01, "--out", "small"]
    assert auto(*flags).code == 130
    Path("small/.unfinished-x").mkdir(parents=True)  # as an export leaves it when it is killed
    done = auto(*flags)
    assert done.code == 0, done.err
    assert len(asked) == len(set(asked))
    pick, found, _ = the_pick()
    assert found.finalists[0].upper_bound <= 0.01
    assert 0.005 < pick.kl_divergence <= 0.01

    written, count = {path: path.stat().st_mtime_ns for path in Path("small").iterdir()}, len(asked)
    assert len(written) == 4
    again = auto(*flags)
    assert (again.code, again.out, len(asked)) == (0, done.out, count)
    assert {path: path.stat().st_mtime_ns for path in Path("small").iterdir()} == written
    assert [path.name for path in Path().glob("*.yaml")] == ["small.yaml"]
    assert quantsweep("run", "small.yaml", "--in-process").code == 0
    assert read_manifests(Path("results"))[-1].picks == [found]


def test_a_kl_that_nothing_meets_names_the_closest_and_writes_nothing(auto):
    done = auto("--max-kl", 1e-9, "--out", "small")
    assert (done.code, Path("small").exists()) == (3, False)
    command = shlex.split(done.out.splitlines()[-1])
    assert "closest" in done.out and quantsweep(*command[1:]).code == 0
    assert next(Path("DIR").glob("*.gguf")).stat().st_size == round(the_pick()[0].file_size_mb * 1e6)


@pytest.mark.parametrize("runtime", ["llama.cpp", pytest.param("transformers", marks=pytest.mark.slow)])
def test_a_size_that_nothing_fits_is_answered_at_once_with_one_that_works(auto, runtime):
    done = auto("--for", runtime, "--max-size-mb", 0.01)
    assert (done.code, os.listdir()) == (3, ["notes.txt"])
    smallest = done.out.split()[-2]
    assert auto("--for", runtime, "--max-size-mb", smallest, "--out", "small").code == 0
    assert the_pick()[0].file_size_mb <= float(smallest)


def test_max_bits_limits_the_whole_file_and_only_a_low_one_brings_in_the_types_with_vectors(auto, tmp_path):
    wide = tiny_gguf_model(tmp_path / "wide", hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    weights = sum(each.numel() for each in load_model(wide).parameters())
    done = auto("--max-bits", "2.9", model=wide)
    assert done.code == 0, done.err
    (file,) = Path("wide-llama.cpp-2.9bits").glob("*.gguf")
    assert 2.7 < 8 * file.stat().st_size / weights <= 2.9
    assert set(the_pick()[0].layer_types) & set(GRID_TYPES)
    assert "another runtime, limit" in auto("--max-bits", "3", "--out", file.parent, model=wide).err
    assert auto("--dry-run", "--out", "usual", model=wide).code == 0
    assert not {
        entry.get("type") for entry in yaml.safe_load(Path("usual.yaml").read_text())["methods"]
    } & set(GRID_MIXES)


@pytest.mark.parametrize("runtime", ["llama.cpp", "vllm"])
def test_too_few_bits_are_answered_with_enough(auto, model, runtime):
    done = auto("--for", runtime, "--max-bits", "0.5")
    assert done.code == 3
    bits = re.findall(r"or ([\d.]+) bits for each weight", done.out)[0]
    assert auto("--for", runtime, "--max-bits", bits, "--dry-run", "--out", "small").code == 0
    weights = sum(each.numel() for each in load_model(model).parameters())
    limit = SweepSpec.from_file("small.yaml").search.max_size_mb
    assert limit == pytest.approx(float(bits) * weights / 8e6, abs=0.001)


def test_the_pick_is_not_quantized_again_where_it_outgrows_the_default_cache(auto, monkeypatch):
    monkeypatch.setattr("quant.runtime.weight_cache._DEFAULT_GB", 1e-6)
    monkeypatch.setattr(os, "environ", os.environ | {"QUANTSWEEP_CACHE": str(Path("cache").absolute())})
    done = auto("--max-size-mb", 0.1)
    assert done.code == 0 and "again" not in done.err


def test_an_adapter_and_chats_give_a_gguf_of_the_merged_model_with_its_template(auto, model):
    import gguf
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(load_model(model), config)
    adapted.save_pretrained("my-lora")
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained("my-lora")
    write_chats("chats.jsonl", tiny_chats(count=60))
    done = auto("--max-size-mb", 0.2, "--out", "small", model="./my-lora", data="chats.jsonl")
    assert done.code == 0, done.err
    (file,) = Path("small").glob("*.gguf")
    assert gguf.GGUFReader(file).fields["tokenizer.chat_template"].contents() == CHAT_TEMPLATE
    exported, windows = read_back(file, str(model)), torch.randint(700, (2, 32))
    merged, base = (
        score(each, exported, windows).kl for each in (adapted.merge_and_unload(), load_model(model))
    )
    assert merged < base / 10


@pytest.mark.slow
def test_chats_are_enough(auto, tmp_path):
    chat_model = tiny_model(tmp_path / "chatty", chat_template=CHAT_TEMPLATE)
    write_chats("chats.jsonl", tiny_chats(count=120))
    done = auto("--for", "transformers", "--max-size-mb", 100, model=chat_model, data="chats.jsonl")
    assert done.code == 0, done.err
    assert "of the assistant's" in Path("chatty-transformers-100MB/README.md").read_text()


def test_a_dry_run_saves_a_spec_and_never_replaces_an_edited_one(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(model, "1.10")
    done = quantsweep("auto", "./1.10", "--dry-run", "--out", "small")
    assert (done.code, sorted(os.listdir())) == (0, ["1.10", "small.yaml"])
    assert "--data FILE adds your own" in done.err and "the size of Q4_K_M" in done.err
    spec = SweepSpec.from_file("small.yaml")
    assert (spec.models[0].name, spec.datasets[0].path, spec.search.runtime) == ("1.10", "mixed", "llama.cpp")
    edited = yaml.safe_dump(yaml.safe_load(Path("small.yaml").read_text()) | {"seed": 1})
    Path("small.yaml").write_text(edited)
    assert "small-2.yaml" in quantsweep("auto", "./1.10", "--dry-run", "--out", "small").err
    assert Path("small.yaml").read_text() == edited


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--for", "ollama"], "not a runtime"),
        (["--max-kl", "nan"], "above 0"),
        (["--max-size-mb", "-1"], "above 0"),
        (["--max-size-mb", "1e308"], "at most 1e+09"),
        (["--out", "taken"], "exists already"),
        (["--out", "x" * 300], "cannot write"),
        (["--out", "new/" + "x" * 300], "cannot write"),
        (["--out", "dangling"], "exists already"),
        (["--data", "columns.csv"], "give that name to one of"),
        (["--max-bits", "0"], "--max-bits is 0"),
        (["--out", "notes.txt"], "exists already"),
        (["--out", "notes.txt/inside"], "cannot"),
        (["--out", "new", "--results", "new/results"], "would hold the results"),
        (["--data", "short.txt"], "give a longer file"),
        (["--data", "missing.txt"], "missing.txt"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(auto, flags, message):
    Path("taken").mkdir()
    Path("taken/README.md").write_text("mine")
    Path("short.txt").write_text(sample_text(words=500))
    Path("dangling").symlink_to("nowhere")
    Path("columns.csv").write_text("a,b\n" + "".join(f"ba ko {n} di mu,ko ba mu {n} di\n" for n in range(50)))
    done = auto(*flags)
    assert (done.code, Path("results").exists()) == (2, False)
    assert message in done.err.splitlines()[-1]


@pytest.mark.parametrize(
    ("architecture", "runtime", "cause"), [("gpt2", "vllm", "nn.Linear"), ("llama", "llama.cpp", "GGUF")]
)
def test_a_model_that_the_runtime_cannot_take_is_refused_with_the_cause(
    auto, tmp_path, architecture, runtime, cause
):
    done = auto("--for", runtime, model=tiny_model(tmp_path / "other", architecture))
    assert done.code == 2 and cause in done.err.splitlines()[-1]


@pytest.mark.parametrize("name", EFFORTS)
@pytest.mark.parametrize("tokens", [400, 5000, 31_000, 10**6])
def test_the_windows_fit_the_held_out_text(name, tokens):
    wanted = EFFORTS[name].for_window(min(1024, EFFORTS[name].window))
    effort = wanted.for_text(tokens, 4 * tokens, "notes", blended=False)
    assert (effort.calibration_windows + effort.validation_windows) * effort.window <= tokens
    assert effort.window <= 1024 and effort.validation_windows >= 3 and effort.calibration_windows >= 8
    blend = wanted.for_text(tokens, 4 * tokens, "notes", blended=True)
    assert blend.calibration_windows * blend.window == wanted.calibration_windows * wanted.window
    with pytest.raises(InputError, match="too short"):
        wanted.for_text(380, 4000, "notes", blended=False)


@pytest.mark.parametrize(
    ("name", "columns", "tokens"), [("low", 1536, 4096), ("low", 8192, 8192), ("high", 14336, 229376)]
)
def test_wider_layers_get_more_calibration_tokens(name, columns, tokens):
    effort = EFFORTS[name].for_width(columns)
    assert effort.calibration_windows * effort.window == tokens


@pytest.mark.parametrize(
    "mebibytes, flags, replies", [(1, [], None), (1, ["--answers", "3"], 3), (80000, [], 12)]
)
def test_a_model_that_does_not_fit_the_gpu_replies_only_if_asked(auto, fake_gpus, mebibytes, flags, replies):
    fake_gpus(f"0, GPU-aa, H100, {mebibytes}, Disabled")
    done = auto("--dry-run", "--out", "out", *flags)
    assert yaml.safe_load(Path("out.yaml").read_text())["eval"].get("answers") == replies
    assert ("It compares no replies" in done.err) == (replies is None)
