"""Sweeps on text that the model writes: who writes it, where it is kept, and what is scored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
import yaml

from orchestrator.planning.plan import make_plan
from orchestrator.spec import SweepSpec
from quant import load_quantized
from quant.data.mixed import starts
from quant.runtime.session import Session
from tests.llama_cpp import load_model, sample_text, tiny_gguf_model
from tests.orchestrator.command import quantsweep
from tests.tiny import CHAT_TEMPLATE, tiny_chats, tiny_model, write_chats

GPTQ = {"method": "gptq", "bits": 3, "group_size": 32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny_gguf_model(tmp_path_factory.mktemp("mixed") / "tiny", num_hidden_layers=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def sweep(model, tmp_path, monkeypatch):
    """Runs a spec, and returns all rows. `sweep.written` counts the model's turns at writing."""
    monkeypatch.chdir(tmp_path)
    write = Session.write

    def counted(session, *arguments):
        call.written += 1
        return write(session, *arguments)

    def call(*flags, command="run", code=0, **changes):
        spec = {"models": [str(model)], "datasets": ["mixed"], "eval": {"window": 64, "max_tokens": 18 * 64}}
        spec |= {"calibration": {"windows": 8}, "methods": [GPTQ]} | changes
        Path("s.yaml").write_text(yaml.safe_dump(spec))
        call.done = quantsweep(command, "s.yaml", *["--in-process"] * (command == "run"), *flags)
        assert call.done.code == code, call.done.err
        return pd.read_parquet("results/trials") if command == "run" else None

    call.written = 0
    monkeypatch.setattr(Session, "write", counted)
    return call


def documents(part, results="results"):
    (path,) = Path(results, "texts").glob(f"{part}-*.json")
    return json.loads(path.read_text())["documents"]


@torch.no_grad()
def test_each_kinds_kl_is_that_of_a_plain_loop_over_the_kept_tokens(sweep, model):
    row = sweep().query("method == 'gptq'").iloc[0]
    assert quantsweep("export", row.trial_id, "out").code == 0
    ids = torch.tensor(documents("test"))
    p, q = (each(ids).logits[:, 7:-1].log_softmax(-1) for each in (load_model(model), load_quantized("out")))
    kl, kinds = (p.exp() * (p - q)).sum(-1).numpy(), np.array([start.kind for start in starts("test", 18)])
    assert row.kl_divergence == pytest.approx(kl.mean(), rel=1e-3)
    assert [each["kind"] for each in row.kl_by_kind] == kinds[:9].tolist()
    for each in row.kl_by_kind:
        own = kl[kinds == each["kind"]]
        assert (each["kl"], each["tokens"]) == (pytest.approx(own.mean(), rel=1e-3), own.size)
        assert each["stderr"] == pytest.approx(own.reshape(4, -1).mean(1).std(ddof=1) / 2, rel=0.02)


def test_requests_go_through_the_chat_template_and_openings_do_not(sweep, model):
    sweep(eval={"window": 128, "max_tokens": 256}, methods=[{"method": "base"}])
    tokenizer, (request, opening) = transformers.AutoTokenizer.from_pretrained(model), starts("test", 2)
    turns = [{"role": "system", "content": request.system}, {"role": "user", "content": request.text}]
    asked = tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]
    begun = tokenizer(opening.text)["input_ids"]
    first, second = documents("test")
    assert len(asked) > 96 and first[:96] == asked[:1] + asked[-95:]  # a long prompt loses its middle
    assert second[: len(begun)] == begun


def test_it_is_written_once_and_never_by_plan(sweep):
    sweep(command="plan")
    assert sweep.written == 0 and not Path("results").exists()
    sweep()
    rows = sweep(methods=[GPTQ, GPTQ | {"bits": 4}])
    assert sweep.written == 1 and set(rows.status) == {"ok"} and len(rows) == 3


def test_an_export_on_another_machine_reads_the_kept_tokens(sweep, monkeypatch):
    row = sweep().query("method == 'gptq'").iloc[0]
    assert quantsweep("merge", "results", "--results", "copy").code == 0
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(Path("empty").absolute()))
    monkeypatch.setattr("quant.runtime.tokens.write_documents", None)
    done = quantsweep("export", row.trial_id, "out", "--results", "copy")
    assert done.code == 0 and "again" in done.err and "differently" not in done.err


def test_a_damaged_text_is_written_again_with_a_warning(sweep):
    sweep()
    before, (path,) = documents("test"), Path("results/texts").glob("test-*")
    path.write_text(path.read_text().replace("[[", "[[9", 1))
    sweep("--force")
    assert "is damaged" in sweep.done.err and documents("test") == before


def test_the_seed_the_weights_and_the_template_are_part_of_its_identity(model, tmp_path):
    def fingerprint(folder, seed=0):
        spec = SweepSpec.from_dict(
            {"models": [str(folder)], "datasets": ["mixed"], "methods": [GPTQ], "seed": seed}
        )
        return make_plan(spec).trials("cpu")[0].dataset_fingerprint

    copy, retemplated = (shutil.copytree(model, tmp_path / name) for name in ("copy", "retemplated"))
    (retemplated / "chat_template.jinja").write_text("{{ messages[0].content }}")
    others = [fingerprint(model, 1), fingerprint(retemplated), fingerprint(tiny_model(tmp_path / "other"))]
    assert fingerprint(copy) == fingerprint(model) and len({fingerprint(model), *others}) == 4


def test_a_template_that_fails_gives_rows_with_the_cause(sweep, model):
    broken = shutil.copytree(model, Path("broken"))
    (broken / "chat_template.jinja").write_text("{{ raise_exception('no way') }}")
    rows = sweep(models=["./broken"], code=1)
    assert set(rows.status) == {"failed"} and rows.error.str.contains("could not be written.*no way").all()


@pytest.mark.parametrize("name", ["notes.txt", "chats.jsonl"])
def test_a_blend_scores_the_users_data_as_it_would_be_scored_alone(sweep, name):
    Path("notes.txt").write_text(sample_text(words=4000))
    write_chats("chats.jsonl", tiny_chats(count=60))
    woq = [{"method": "woq", "bits": 3}]
    alone = {"path": name, "name": "alone", "hold_out": True}
    sweep(datasets=[alone], eval={"window": 64, "max_tokens": 9 * 64}, methods=woq)
    search = {"max_size_mb": 9, "max_windows": 4, "keep": {"method": "woq"}}
    rows = sweep(datasets=[{"path": name, "blend": True}], methods=[*woq, GPTQ], search=search)
    alone, blend = (row for _, row in rows.query("method == 'woq'").sort_values("run_id").iterrows())
    own, *others = blend.kl_by_kind
    assert (own["kind"], len(others)) == ("own", 9) and "blend" in blend.notes
    assert own["kl"] == pytest.approx(alone.kl_divergence, rel=1e-3)
    assert len(documents("calibration")) == 4


@pytest.mark.parametrize(
    ("width", "given", "windows"), [(128, {}, 16), (384, {}, 24), (384, {"windows": 16}, 16)]
)
def test_by_default_a_wide_model_gets_more_calibration_windows(tmp_path, width, given, windows):
    spec = {"models": [str(tiny_model(tmp_path / "m", intermediate_size=width))], "datasets": ["mixed"]}
    spec |= {"eval": {"window": 32}, "calibration": given, "methods": [GPTQ]}
    assert make_plan(SweepSpec.from_dict(spec)).trials("cpu")[-1].calibration.windows == windows


def test_a_search_without_a_goal_races_on_it(sweep):
    methods = [{"method": "woq", "bits": 3, "group_size": [8, None]}]
    rows = sweep(eval={"window": 128, "max_tokens": 256}, methods=methods, search={"max_windows": 8})
    assert dict(zip(rows.params, rows.status, strict=True)) == {
        "----": "ok",
        "fixed_g8": "ok",
        "fixed": "pruned",
    }
    assert len(documents("validation")) == 8 and not list(Path("results/texts").glob("calibration*"))


def test_a_cache_that_cannot_be_written_fails_no_trial(sweep, model, monkeypatch):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
    peft.get_peft_model(load_model(model), config).save_pretrained("lora")
    Path("file").touch()
    with monkeypatch.context() as patch:
        patch.setenv("QUANTSWEEP_CACHE", str(Path("file/cache").absolute()))
        assert set(sweep(models=["./lora"]).status) == {"ok"}
    first, second = sweep("--force", models=["./lora"]).query("method == 'gptq'").kl_divergence
    assert first == second
