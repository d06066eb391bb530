import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

from quant.config import DatasetConfig, MethodConfig, ModelConfig
from quant.config.trial import make_trial
from quant.errors import InputError
from quant.models.loading import load_notes, load_preprocessor, load_weights
from quant.models.sources import resolve_model
from tests.exports import sweep

COMMIT = "a1" * 20
RESOLVE = """
import sys
from quant.config import ModelConfig
from quant.errors import InputError
from quant.models.sources import fetch_model, resolve_model
for path in sys.argv[1:]:
    try:
        model = resolve_model(ModelConfig(name="m", path=path))
        print(model.fingerprint, fetch_model(model).name, "torch" in sys.modules)
    except InputError as error:
        print(error)
"""


def resolve(folder):
    return resolve_model(ModelConfig(name="m", path=str(folder)))


def resolve_on_hub(cache, *repos, **environment):
    environment = os.environ | {"HF_HOME": str(cache), "HF_HUB_CACHE": str(cache)} | environment
    done = subprocess.run(
        [sys.executable, "-c", RESOLVE, *repos], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_folder_is_known_by_its_model_files_not_its_place(tmp_path, llama_dir):
    copy = shutil.copytree(llama_dir, tmp_path / "copy")
    (copy / "notes.txt").write_text("not part of the model")
    model = resolve(copy)
    assert model.fingerprint == resolve(llama_dir).fingerprint
    assert (model.kind, model.max_positions, model.parameters) == ("text", 128, 90432)
    (copy / "tokenizer.json").write_text((copy / "tokenizer.json").read_text().replace('"ba"', '"zz"'))
    assert resolve(copy).fingerprint != model.fingerprint


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"architectures": ["BertForMaskedLM"]}, "only causal language models"),
        ({"is_encoder_decoder": True}, "only causal language models"),
        ({"quantization_config": {"bits": 4}}, "quantized already"),
    ],
)
def test_models_that_would_give_wrong_numbers_are_refused(tmp_path, llama_dir, change, cause):
    config = shutil.copytree(llama_dir, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(InputError, match=cause):
        resolve(config.parent)


@pytest.mark.parametrize(
    ("named", "dtype"),
    [
        ({}, "bfloat16"),
        ({"dtype": "float16"}, "float16"),
        ({"torch_dtype": "float16"}, "float16"),
        ({"torch_dtype": "float32"}, "bfloat16"),
        ({"dtype": "bfloat16", "text_config": {"dtype": "float16"}}, "bfloat16"),
        ({"dtype": None, "text_config": {"torch_dtype": "float16"}}, "float16"),
        ({"dtype": {"odd": 1}}, "bfloat16"),
    ],
)
def test_the_default_dtype_on_cuda_comes_from_the_configuration_alone(tmp_path, llama_dir, named, dtype):
    config = shutil.copytree(llama_dir, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps({"model_type": "llama"} | named))

    def trial(device, **change):
        model = resolve(config.parent).model_copy(update=change)
        return make_trial(
            model, DatasetConfig(name="d", path="d"), "d", MethodConfig(method="base"), device=device
        )

    assert (trial("cuda").dtype, trial("cpu").dtype) == (dtype, "float32")
    assert trial("cuda", dtype="float32").dtype == "float32"
    assert {trial("cuda", checkpoint_dtype=found).trial_id for found in (None, "float16")} == {
        trial("cuda").trial_id
    }


def test_broken_folders_name_what_is_wrong(tmp_path, llama_dir):
    with pytest.raises(InputError, match="there is no folder"):
        resolve(tmp_path / "copy")
    with pytest.raises(InputError, match=r"has no config\.json"):
        resolve(tmp_path)
    weights = shutil.copytree(llama_dir, tmp_path / "copy") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    with pytest.raises(InputError, match="damaged or incomplete"):
        resolve(weights.parent)


def test_offline_a_hub_model_comes_from_the_cache(tmp_path, llama_dir):
    repo = tmp_path / "models--acme--tiny"
    shutil.copytree(llama_dir, repo / "snapshots" / COMMIT)
    (repo / "refs").mkdir()
    (repo / "refs" / "main").write_text(COMMIT)
    cached, absent = resolve_on_hub(tmp_path, "acme/tiny", "acme/other", HF_HUB_OFFLINE="1")
    assert cached == f"{COMMIT} {COMMIT} False"
    assert "acme/other is not in the local cache" in absent


def test_gated_and_unknown_models_say_so(tmp_path):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401 if "llama" in self.path else 404)
            self.send_header("X-Error-Code", "GatedRepo" if "llama" in self.path else "RepoNotFound")
            self.end_headers()

        do_GET = do_HEAD

    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        gated, unknown = resolve_on_hub(
            tmp_path, "llama3", "wisper", HF_ENDPOINT=endpoint, HF_HUB_OFFLINE="0"
        )
        server.shutdown()
    assert "meta-llama/Meta-Llama-3-8B is gated" in gated
    assert "has no model 'wisper'" in unknown
    assert "did you mean 'whisper'" in unknown


def test_a_chat_template_has_one_hash_wherever_it_is_kept(tmp_path, llama_dir):
    def with_file(name, content):
        folder = shutil.copytree(llama_dir, tmp_path / str(len(list(tmp_path.iterdir()))))
        old = json.loads((folder / name).read_text()) if (folder / name).exists() else {}
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(old | content))
        model = resolve(folder)
        return model.chat_template, load_preprocessor(model, folder).chat_template

    assert resolve(llama_dir).chat_template is None
    found = with_file("chat_template.jinja", "a")
    assert found == with_file("tokenizer_config.json", {"chat_template": "a"})
    assert found == with_file("chat_template.json", {"chat_template": "a"})
    assert (
        found[0]
        == with_file("tokenizer_config.json", {"chat_template": [{"name": "default", "template": "a"}]})[0]
    )
    assert with_file("chat_template.jinja", "b")[0] not in (found[0], None)


def test_every_row_notes_the_weights_that_the_configuration_leaves_unused(tmp_path, llama_dir):
    config = shutil.copytree(llama_dir, tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"num_hidden_layers": 1}))
    assert load_notes(load_weights(resolve(llama_dir), llama_dir, torch.float32)[0]) == []
    for row in sweep(tmp_path, config.parent, {"method": "woq", "bits": 8}):
        assert "leaves 9 of the checkpoint's tensors unused, such as model.layers.1." in row.notes


def test_a_folder_with_a_variant_and_a_template_keeps_the_first_releases_fingerprint(tmp_path):
    for name in (
        "config.json",
        "pytorch_model.bin",
        "pytorch_model.fp16.bin",
        "chat_template.jinja",
        "LICENSE",
    ):
        (tmp_path / name).write_text("{}")
    assert resolve(tmp_path).fingerprint == "41f8e65e954b12e3"
