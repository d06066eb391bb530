"""Distinct names, cards, families, and `quantsweep publish` against a stand-in for the Hub."""

import json
import re
import shlex
import shutil
from pathlib import Path

import gguf
import pytest
import yaml
from huggingface_hub import constants, hf_hub_download

from quant.export.card import append_section
from quant.export.family import gather, record
from quant.export.receipt import CARD, export_path, exports_in, read_receipt, write_receipt
from quant.export.replacing import make_way
from quant.models.files import RECEIPT
from quant.targets.gguf.naming import fetchable, hub_commands
from tests.exports import export, sweep
from tests.hub import TOKEN, serving
from tests.llama_cpp import load_model, tiny_gguf_model
from tests.llama_server import llama_server
from tests.orchestrator.command import quantsweep

REPO = "me/tiny-GGUF"
FACTS = "---\nlicense: other\nlicense_name: tiny-terms\nlanguage: [en, 'no']\nbase_model: acme/Tiny\n---\n"


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The folder of a sweep, and each row with its export by its `params`."""
    folder = tmp_path_factory.mktemp("made")
    sizes = dict(hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    model = tiny_gguf_model(folder / "tuned", dtype="bfloat16", **sizes)
    (model / "README.md").write_text(FACTS)
    (model / "LICENSE").write_text("Terms.")
    methods = [{"method": "gguf", "type": "Q8_0"}, {"method": "gguf", "type": "Q4_K_M", "pure": True}]
    _, pure, eight, woq = sweep(folder, model, *methods, {"method": "woq", "bits": 8})
    rows = {"pure": (pure, "gguf"), "eight": (eight, "gguf"), "folder": (woq, "hf")}
    return folder, {name: (row, export(folder, row, format)) for name, (row, format) in rows.items()}


@pytest.fixture
def copy(made, tmp_path):
    return lambda name, to=None: shutil.copytree(made[1][name][1], tmp_path / (to or name))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    with serving(monkeypatch, tmp_path) as hub:
        yield hub


@pytest.fixture
def unrun(tmp_path, monkeypatch):
    """Saves the time that llama.cpp takes."""
    monkeypatch.setenv("QUANTSWEEP_LLAMA_CPP", str(tmp_path))


def general(path):
    fields = gguf.GGUFReader(path).fields
    return {key[8:]: field.contents() for key, field in fields.items() if key.startswith("general.")}


def front_matter(folder):
    return yaml.safe_load((folder / CARD).read_text().split("---\n")[1])


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }


def test_a_pure_file_is_not_called_a_medium_mix_and_a_distinct_name_changes_nothing_else(made, tmp_path):
    folder, (row, plain) = made[0], made[1]["pure"]
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(plain / "tuned-Q4_K.gguf").tensors} == {
        "Q4_K",
        "F32",
    }
    assert general(plain / "tuned-Q4_K.gguf")["file_type"] == gguf.LlamaFileType.MOSTLY_Q4_K_S
    done = quantsweep("export", row.trial_id, tmp_path, "--distinct-name", "--results", folder / "results")
    name = "tuned-4.50bpw-Q4_K_S.gguf"
    assert done.code == 0 and (tmp_path / name).read_bytes() == (plain / "tuned-Q4_K.gguf").read_bytes()
    assert (tmp_path / name).stat().st_size == round(row.file_size_mb * 1e6)
    assert f"llama-server -m {name}\n" in (tmp_path / CARD).read_text()
    assert (tmp_path / "Modelfile").read_text() == f"FROM ./{name}\n"


@pytest.mark.parametrize("name", ["eight", "folder"])
def test_a_local_fine_tunes_card_has_its_base_licence_languages_and_size(made, name):
    out, size = made[1][name][1], (made[0] / "tuned/model.safetensors").stat().st_size / 1e6
    kept = {"license": "other", "license_name": "tiny-terms", "language": ["en", "no"]}
    assert front_matter(out) == kept | {
        "tags": ["quantsweep"],
        "base_model": "acme/Tiny",
        "base_model_relation": "finetune",
    }
    card = (out / CARD).read_text()
    assert "based on [acme/Tiny](https://huggingface.co/acme/Tiny)" in card
    assert re.search(r"(?:file|export), MB \| \S+ \| (\S+) \|", card)[1] == f"{size:.5g}"


def test_an_adapter_has_its_own_name_and_the_licence_of_its_base_on_the_hub(hub, tmp_path):
    import peft

    base = tiny_gguf_model(tmp_path / "base", num_hidden_layers=1)
    (base / CARD).write_text(FACTS)
    lora = tmp_path / "acme-lora"
    peft.get_peft_model(load_model(base), peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(lora)
    assert str(base) in (lora / CARD).read_text()
    settings = json.loads((lora / "adapter_config.json").read_text())
    (lora / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": "acme/Tiny-Chat"})
    )
    hub.publish("acme/Tiny-Chat", base)

    out = export(tmp_path, sweep(tmp_path, lora, {"method": "gguf", "type": "Q8_0"})[1], "gguf")
    found, front = general(out / "acme-lora-Q8_0.gguf"), front_matter(out)
    assert (found["name"], found["license"], found["languages"]) == ("Acme Lora", "other", ["en", "no"])
    assert found["base_model.0.repo_url"] == "https://huggingface.co/acme/Tiny-Chat"
    assert (front["base_model"], front["license"], front["language"]) == (
        "acme/Tiny-Chat",
        "other",
        ["en", "no"],
    )
    assert not any(str(tmp_path).encode() in content for content in contents(out).values())


def test_each_file_gets_a_tag_that_no_other_has():
    names = ["m-3.10bpw-Q4_0.gguf", "m-3.90bpw-Q4_0.gguf", "m-Q8_0.gguf", "m-mixed.gguf", "m-Q4_K.gguf"]
    tags = [command[-1].partition(":")[2] for command in hub_commands(REPO, names)]
    assert tags[::2] == ["3.10bpw-Q4_0", "3.90bpw-Q4_0", "Q8_0", "mixed", "Q4_K"]
    assert tags[1::2] == [*names[:2], "Q8_0", *names[3:]]
    assert fetchable("smtpd-mtp-imatrix-Q8_0") == "smtpd-MTP-IMATRIX-Q8_0"


def test_a_family_is_uploaded_privately_and_llama_server_finds_each_file_by_its_tag(
    copy, hub, tmp_path, monkeypatch
):
    out = tmp_path / "family"
    receipt = gather(out, [copy("pure", "family/a"), copy("eight"), copy("pure")])
    append_section(out, "Sizes", [], ["Take the largest that fits."])
    (out / "chart.svg").write_text("<svg/>")
    receipt = record(out, receipt, CARD, "chart.svg")
    stems = ["tuned-4.50bpw-Q4_K_S", "tuned-Q8_0", "tuned-4.50bpw-2-Q4_K_S"]
    own = [f"{stem}.{suffix}" for stem in stems for suffix in ("gguf", "Modelfile")]
    assert {path.name for path in out.iterdir()} == {*own, CARD, RECEIPT, "LICENSE", "chart.svg"}
    assert [export_path(*each) for each in exports_in(out, receipt)] == [out / name for name in own[::2]]
    assert [(out / name).read_text() for name in own[1::2]] == [f"FROM ./{name}\n" for name in own[::2]]
    card = (out / CARD).read_text()
    assert front_matter(out)["license"] == "other" and "Measurements" not in card
    assert "-m tuned-Q8_0.gguf\n" in card and "-f tuned-Q8_0.Modelfile " in card

    whole = contents(out)
    (out / "notes.txt").write_text("Not for others.")
    done = quantsweep("publish", out, REPO)
    assert done.code == 0, done.out + done.err
    assert "no part of the export: notes.txt" in done.out
    assert (hub.files(REPO), hub.private) == (whole | {".gitattributes": b""}, {REPO})

    for name in own[::2]:
        hf_hub_download(REPO, name)
    monkeypatch.setenv("LLAMA_CACHE", constants.HF_HUB_CACHE)
    monkeypatch.setenv("MODEL_ENDPOINT", hub.url)
    commands = [shlex.split(line) for line in done.out.splitlines() if line.startswith("  llama-server")]
    for (_, flag, model), name in zip(commands, own[::2], strict=True):
        with llama_server(model, flag) as ask:
            assert Path(ask("/props")["model_path"]).name == name
    assert done.out.count("its predictions are the scored model's") == 3


def test_verify_names_the_member_of_a_family_that_fails(copy, tmp_path, unrun):
    first = copy("eight")
    write_receipt(first, read_receipt(first).model_copy(update={"limit_bytes": 5}))
    gather(out := tmp_path / "family", [first, copy("pure")])
    (out / "tuned-4.50bpw-Q4_K_S.gguf").unlink()
    (out / "tuned-Q8_0.Modelfile").write_text("A user may edit it.")
    done = quantsweep("verify", out)
    missing, large = done.out.splitlines()[1:]
    assert (done.code, missing) == (3, "  tuned-4.50bpw-Q4_K_S.gguf is missing.")
    assert large.startswith("  tuned-Q8_0: ") and "over the limit of 5" in large


def test_a_family_of_folders_has_a_whole_export_in_each(copy, hub, tmp_path):
    receipt = gather(out := tmp_path / "family", [copy("folder", "a"), copy("folder", "b")])
    (first, _), (second, _) = exports_in(out, receipt)
    assert re.fullmatch(r"tuned-8\.\d\dbpw", first.name) and first.parent == second.parent == out
    assert quantsweep("verify", second).code == 0
    done = quantsweep("publish", out, REPO, "--public")
    assert (done.code, done.out.count("are the scored model's")) == (0, 2)
    assert (hub.files(REPO), hub.private) == (contents(out) | {".gitattributes": b""}, set())

    (second / "chat_template.jinja").write_text("new")
    assert f"{second.name}/chat_template.jinja was added" in quantsweep("verify", out).out
    (second / "chat_template.jinja").unlink()
    assert make_way(out, receipt, receipt) is None and [path.name for path in out.iterdir()] == [RECEIPT]


def test_the_hub_hears_nothing_of_a_dry_run_a_faulty_export_or_bad_input(copy, hub, monkeypatch, unrun):
    out = copy("eight")
    done = quantsweep("publish", out, REPO, "--dry-run")
    assert done.code == 0 and "uploads 5 files" in done.out and f"ollama run hf.co/{REPO}:Q8_0" in done.out
    for repository in ("tiny", "a/b/c", "me/a b"):
        assert quantsweep("publish", out, repository).code == 2
    assert quantsweep("publish", out / "missing", REPO).code == 2
    (out / "LICENSE").write_text("Others")
    assert quantsweep("publish", out, REPO).code == 3
    (out / RECEIPT).unlink()
    assert "has no receipt" in quantsweep("publish", out, REPO).err
    monkeypatch.delenv("HF_TOKEN")
    monkeypatch.delenv("HUGGING_FACE_HUB_TOKEN", raising=False)
    assert "set HF_TOKEN" in quantsweep("publish", out, REPO).err
    assert hub.requests == []


def test_a_repository_that_exists_is_changed_only_as_the_flags_say(copy, hub, made, unrun):
    eight, pure = copy("eight"), copy("pure")
    before = hub.publish(REPO, made[0] / "tuned")
    assert "is public" in quantsweep("publish", eight, REPO, "--replace").err
    assert "model.safetensors" in quantsweep("publish", eight, REPO, "--public").err
    assert hub.main[REPO] == before

    assert quantsweep("publish", eight, "me/own").code == 0
    (eight / CARD).write_text("My own card.")
    assert "stays so" in quantsweep("publish", eight, "me/own", "--public").out
    assert (hub.files("me/own")[CARD], hub.private) == (b"My own card.", {"me/own"})
    assert "tuned-Q8_0.gguf" in quantsweep("publish", pure, "me/own").err
    assert quantsweep("publish", pure, "me/own", "--replace").code == 0
    assert hub.files("me/own") == contents(pure) | {".gitattributes": b""}


def test_a_refusal_is_explained_and_leaves_no_half_upload(copy, hub, monkeypatch, unrun):
    out = copy("eight")
    hub.fault = lambda method, path: 403 if method == "PUT" else None
    done = quantsweep("publish", out, REPO)
    assert (done.code, list(hub.files(REPO))) == (2, [".gitattributes"]) and "403 Forbidden" in done.err
    monkeypatch.setenv("HF_TOKEN", "expired")
    done = quantsweep("publish", out, "me/other")
    assert done.code == 2 and "401 Unauthorized" in done.err and "expired" not in done.err
