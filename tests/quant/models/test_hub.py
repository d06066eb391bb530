import json
import shutil
import time

import peft
import pytest
import torch
import transformers as t
from huggingface_hub import constants

from quant.config import ModelConfig
from quant.errors import InputError
from quant.models.loading import load_weights
from quant.models.sources import bytes_to_download, fetch_model, resolve_model
from tests.exports import export, logits, sweep
from tests.hub import DROP, serving


@pytest.fixture
def hub(monkeypatch, tmp_path, llama_dir):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with serving(monkeypatch, tmp_path) as hub:
        hub.folder = shutil.copytree(llama_dir, tmp_path / "model")
        hub.first = hub.publish("lab/chat", hub.folder)
        yield hub


def resolve(repo="lab/chat", **more):
    return resolve_model(ModelConfig(name="m", path=repo, **more))


def failing(fault, part="", times=10**6, method=None):
    left = iter(range(times))
    return lambda verb, path: (
        fault if part in path and method in (None, verb) and next(left, -1) >= 0 else None
    )


def publish_newer(hub):
    fetch_model(resolve())
    (hub.folder / "LICENSE").write_text("newer")
    return hub.publish("lab/chat", hub.folder)


@pytest.mark.parametrize(
    ("fault", "part", "cause"),
    [
        (429, "/tree/", "429 Too Many Requests"),
        (429, "tokenizer.json", "tokenizer.json of lab/chat: 429"),
        (503, "model.safetensors", "model.safetensors of lab/chat: 503"),
        (403, "model.safetensors", "refused model.safetensors of lab/chat: 403"),
        (DROP, "model.safetensors", "model.safetensors of lab/chat: peer closed"),
    ],
)
def test_a_lasting_fault_keeps_its_cause_and_spoils_no_later_attempt(hub, fault, part, cause):
    hub.fault = failing(fault, part)
    with pytest.raises(InputError, match=cause):
        fetch_model(resolve())
    hub.fault = failing(None)
    assert (fetch_model(resolve()) / "model.safetensors").read_bytes() == hub.commits[hub.first][
        "model.safetensors"
    ]


@pytest.mark.parametrize(
    ("fault", "part", "times"),
    [(429, "/main/", 2), (500, "/tree/", 2), (502, ".safet", 2), (DROP, ".safet", 9)],
)
def test_a_passing_fault_is_outlasted(hub, capsys, fault, part, times):
    hub.fault = failing(fault, part, times, "GET" if part == ".safet" else None)
    assert (fetch_model(resolve()) / "model.safetensors").exists()
    assert "warning: the Hub" not in capsys.readouterr().err


def test_an_older_commit_is_used_only_while_the_hub_is_unavailable_and_never_in_silence(hub, capsys):
    newer = publish_newer(hub)
    hub.fault = failing(429)
    assert fetch_model(resolve()).name == hub.first
    assert f"429 Too Many Requests. Its cached commit {hub.first[:12]}" in capsys.readouterr().err
    hub.fault = failing(429, times=1)
    assert (resolve().revision, capsys.readouterr().err) == (newer, "")


@pytest.mark.parametrize("status", [401, 403])
def test_a_refusal_fails_although_a_commit_is_cached(hub, status):
    publish_newer(hub)
    hub.fault = failing(status, times=1)
    with pytest.raises(InputError, match="HF_TOKEN"):
        resolve()


def test_offline_a_revision_is_that_commit_or_nothing(hub, monkeypatch):
    newer = publish_newer(hub)
    fetch_model(resolve())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    hub.requests.clear()
    assert (resolve().revision, fetch_model(resolve(revision=hub.first)).name) == (newer, hub.first)
    for revision in ("v2", "b" * 40):
        with pytest.raises(InputError, match=f"not in the local cache at {revision}"):
            resolve(revision=revision)
    assert hub.requests == []


@pytest.mark.parametrize("shard_size", ["1GB", "200KB"])
def test_variants_are_neither_fetched_nor_counted(hub, llama_dir, shard_size):
    model = t.AutoModelForCausalLM.from_pretrained(llama_dir)
    (hub.folder / "model.safetensors").unlink()
    model.save_pretrained(hub.folder, max_shard_size=shard_size)
    wanted = {path.name for path in hub.folder.glob("model*")}
    model.half().save_pretrained(hub.folder.with_name("half"), variant="fp16", max_shard_size="100KB")
    for path in hub.folder.with_name("half").glob("model*"):
        shutil.copy(path, hub.folder)
    (hub.folder / "pytorch_model.bin").write_text("older weights")
    hub.publish("lab/chat", hub.folder)
    assert bytes_to_download(resolve()) > 0
    assert {path.name for path in fetch_model(resolve()).glob("*model*")} == wanted
    for found in (resolve(), resolve(str(hub.folder))):
        assert (found.parameters, found.checkpoint_dtype, bytes_to_download(found)) == (90432, "float32", 0)


def test_the_export_of_a_hub_model_keeps_its_templates_and_licence(hub, tmp_path):
    (hub.folder / "additional_chat_templates").mkdir()
    files = {
        "chat_template.jinja": "plain",
        "additional_chat_templates/tools.jinja": "tools",
        "LICENSE": "terms",
    }
    for name, text in files.items():
        (hub.folder / name).write_text(text)
    hub.publish("lab/chat", hub.folder)
    assert resolve().chat_template == resolve(str(hub.folder)).chat_template is not None
    out = export(tmp_path, sweep(tmp_path, "lab/chat", {"method": "woq", "bits": 4})[1], "hf")
    assert {name: (out / name).read_text() for name in files} == files


def test_an_adapter_on_the_hub_is_merged_into_the_commit_that_it_names(hub, tmp_path):
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    unmerged = peft.get_peft_model(t.AutoModelForCausalLM.from_pretrained(hub.folder), config)
    unmerged.save_pretrained(tmp_path / "lora")
    path = tmp_path / "lora/adapter_config.json"
    named = {"base_model_name_or_path": "lab/chat", "revision": hub.first}
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    hub.publish("lab/lora", path.parent)
    (hub.folder / "LICENSE").write_text("newer")
    hub.publish("lab/chat", hub.folder)
    for where in ("lab/lora", str(path.parent)):
        model = resolve(where)
        assert model.base.revision == hub.first
        merged, _ = load_weights(model, fetch_model(model), torch.float32)
        torch.testing.assert_close(logits(merged), logits(unmerged), atol=1e-4, rtol=1e-4)
