import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

from quant import load_quantized, quantize, save_quantized
from quant.errors import InputError
from quant.models.memory import held_bytes
from quant.models.swap import stored_weights
from quant.targets.packed.manifest import FORMAT_VERSION
from tests.tiny import tiny_config

FIXTURES = Path(__file__).parent / "fixtures"
IDS = torch.arange(3, 15)[None]
WINDOWS = torch.randint(256, (4, 32), generator=torch.Generator().manual_seed(0))
Causal = transformers.AutoModelForCausalLM
WOQ = {"method": "woq", "bits": 4}

CASES = {
    "woq": ("llama", WOQ),
    "groups": ("phi", {**WOQ, "bits": 3, "group_size": 24, "symmetric": False}),
    "comb": ("gpt2", {"method": "comb", "bits": 5, "function": "log(sin)", "column_scales": True}),
    "mixed": ("llama", {"method": "woq", "target_bits": 3.8}),
    "experts": ("mixtral", WOQ),
    "transposed-experts": ("gpt_oss", WOQ),
    "scaled-embeddings": ("gemma2", WOQ),
    "tied-head-alone": ("llama", {**WOQ, "layers": {"include": ["lm_head"]}}),
    "tied-pair": ("llama", {**WOQ, "layers": {"include": ["lm_head", "*.embed_tokens"]}}),
    "int4": ("gpt2", {"method": "ao_woq", "bits": 4}),
    "int8": ("llama", {"method": "ao_woq", "bits": 8}),
    "nf4": ("llama", {"method": "nf4"}),
    "fp8": ("mixtral", {"method": "fp8"}),
    "nvfp4": ("gpt_oss", {"method": "nvfp4"}),
    "folded": ("phi", {"method": "awq", "bits": 4}),
}


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def quantized(arch="llama", settings=WOQ, dtype=torch.float32, device="cpu", **config):
    torch.manual_seed(0)
    model = Causal.from_config(tiny_config(arch, **config), dtype=dtype).to(device)
    return quantize(model, calibration=WINDOWS, **settings)


def loaded_as_its_card_says(folder):
    code = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    exec(code.replace("path/to/this/folder", str(folder)), names := {})
    return names["model"]


@pytest.fixture
def saved(tmp_path):
    save_quantized(quantized(), tmp_path / "saved")
    return tmp_path / "saved"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_a_packed_export_is_the_same_model_to_the_last_bit(case, device, tmp_path):
    model, ids = quantized(*CASES[case], device=device), IDS.to(device)
    save_quantized(model, tmp_path)
    loaded = load_quantized(tmp_path, device=device)
    assert torch.equal(loaded(ids).logits, model(ids).logits)
    assert torch.equal(loaded.generate(ids, max_new_tokens=3), model.generate(ids, max_new_tokens=3))
    assert held_bytes(loaded) == held_bytes(model)
    assert [one.kernel for one in stored_weights(loaded)] == [one.kernel for one in stored_weights(model)]


@pytest.mark.parametrize("case", CASES)
def test_an_hf_export_loads_whole_in_transformers(case, tmp_path):
    model = quantized(*CASES[case])
    save_quantized(model, tmp_path, format="hf")
    plain, report = Causal.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    tolerance = 1e-5 if model.dtype == torch.float32 else 0.03
    torch.testing.assert_close(plain(IDS).logits, model(IDS).logits, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "arch, settings, config",
    [
        ("llama", WOQ, {"intermediate_size": 77}),
        ("llama", {**WOQ, "bits": 8, "symmetric": False}, {"intermediate_size": 73}),
        ("llama", {**WOQ, "layers": {"include": ["*mlp*", "lm_head"]}}, {}),
        ("phi", {"method": "gptq", "bits": 4, "group_size": 64, "symmetric": False}, {}),
        ("phi", {**WOQ, "bits": 8, "group_size": 32}, {}),
        ("llama", {"method": "ao_woq", "bits": 8}, {}),
        ("llama", {**WOQ, "bits": 5, "symmetric": False}, {"intermediate_size": 77}),
        ("llama", {"method": "woq", "target_bits": 4.8}, {}),
    ],
)
def test_a_compressed_tensors_export_loads_through_that_library(arch, settings, config, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = quantized(arch, settings, **config)
    save_quantized(model, tmp_path, format="compressed-tensors")
    assert sum(name.endswith("weight_packed") for name in load_file(tmp_path / "model.safetensors")) == len(
        list(stored_weights(model))
    )
    theirs, report = Causal.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(theirs(IDS).logits, model(IDS).logits, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "arch, settings, cause",
    [
        ("llama", {**WOQ, "group_size": 48}, "groups of 48 do not divide"),
        ("llama", {**WOQ, "column_scales": True}, "column scales"),
        ("llama", {"method": "comb", "bits": 4, "function": "asinh"}, "not stored so"),
        ("llama", {"method": "hqq"}, "not stored so"),
        ("gpt2", WOQ, "c_attn is not an nn.Linear"),
        ("gpt_oss", WOQ, "64 inputs of .*gate_up_proj are no multiple of 128.*experts only unquantized"),
        ("mixtral", {**WOQ, "symmetric": False}, "the 64 inputs of .*w1 are no multiple of 128.*asymmetric"),
    ],
)
def test_what_compressed_tensors_cannot_hold_is_refused_and_leaves_nothing(arch, settings, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        save_quantized(quantized(arch, settings), tmp_path / "out", format="compressed-tensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_models_and_loaded_models_save_too(dtype, tmp_path):
    model = quantized(dtype=dtype)
    save_quantized(model, tmp_path / "first")
    save_quantized(load_quantized(tmp_path / "first"), tmp_path / "second")
    assert torch.equal(load_quantized(tmp_path / "second")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize("format", ["packed", "hf", "compressed-tensors"])
def test_a_speech_model_transcribes_as_before(format, whisper_dir, tmp_path):
    if format == "compressed-tensors":
        pytest.importorskip("compressed_tensors")
    auto = transformers.AutoModelForSpeechSeq2Seq
    model = quantize(auto.from_pretrained(whisper_dir), bits=8)
    save_quantized(
        model, tmp_path, tokenizer=transformers.AutoProcessor.from_pretrained(whisper_dir), format=format
    )
    loaded = loaded_as_its_card_says(tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(tmp_path)
    features = processor(
        torch.arange(16000).sin().numpy(), sampling_rate=16000, return_tensors="pt"
    ).input_features
    options = {"language": "en", "max_new_tokens": 6}
    assert torch.equal(loaded.generate(features, **options), model.generate(features, **options))
    assert processor.tokenizer.normalize("Hello, World!").strip() == "hello world"


def test_loading_never_fills_a_full_precision_matrix(tmp_path):
    save_quantized(quantized(intermediate_size=4096), tmp_path)
    large = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            out = func(*args, **(kwargs or {}))
            real = isinstance(out, torch.Tensor) and out.is_floating_point() and not out.is_meta
            if real and out.numel() >= 64 * 4096:
                large.append(func)
            return out

    with Watch():
        load_quantized(tmp_path)
    assert set(large) <= {torch.ops.aten.empty.memory_format, torch.ops.aten.detach.default}  # never touched


def test_the_folder_holds_no_pickle_and_cannot_be_taken_for_a_plain_checkpoint(saved):
    names = ["README.md", "config.json", "generation_config.json", "packed.safetensors"]
    names += ["quantsweep-receipt.json", "quantsweep.json"]
    assert sorted(path.name for path in saved.iterdir()) == names
    assert len({path.stat().st_mode for path in saved.iterdir()}) == 1
    with pytest.raises(OSError):
        Causal.from_pretrained(saved)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_version_of_the_format_still_loads(version):
    folder = FIXTURES / f"v{version}"
    assert json.loads((folder / "quantsweep.json").read_text())["format_version"] == version
    model, expected = load_quantized(folder), load_file(folder / "expected.safetensors")
    for name, layer in model.model.layers[0].named_modules():
        if hasattr(layer, "stored"):
            torch.testing.assert_close(layer.weight.sum(dim=1), expected[name])
    torch.testing.assert_close(model(IDS).logits[0, -1], expected["logits"], atol=5e-3, rtol=0)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "packed.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "packed.safetensors")


SCALE = "model.layers.0.mlp.up_proj:scale"
DAMAGE = {
    "there is no folder": shutil.rmtree,
    "not a packed export": lambda folder: (folder / "quantsweep.json").unlink(),
    "version 99.*upgrade": lambda folder: edit(folder / "quantsweep.json", format_version=99, novelty=1),
    "is damaged: dtype": lambda folder: edit(folder / "quantsweep.json", dtype="float7"),
    "cannot read": lambda folder: (folder / "quantsweep.json").write_text("{"),
    "cannot build the model": lambda folder: (folder / "config.json").unlink(),
    "damaged or incomplete": lambda folder: os.truncate(folder / "packed.safetensors", 20000),
    r"is \(128, 64\), not \(256, 64\)": lambda folder: edit(folder / "config.json", intermediate_size=256),
    "lacks 'model.layers.2": lambda folder: edit(folder / "config.json", num_hidden_layers=3),
    "lacks 'model.norm.weight'": lambda folder: edit_tensors(folder, lambda t: t.pop("model.norm.weight")),
    "scale should be": lambda folder: edit_tensors(folder, lambda t: t.update({SCALE: t[SCALE][:3]})),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_folder_is_refused_with_the_cause(saved, message):
    DAMAGE[message](saved)
    with pytest.raises(InputError, match=message):
        load_quantized(saved)


def test_saving_replaces_nothing(saved):
    before = {path: path.read_bytes() for path in saved.iterdir()}
    for taken in (saved, saved / "README.md"):
        with pytest.raises(InputError, match="exists already"):
            save_quantized(quantized(), taken)
    with pytest.raises(InputError, match="cannot write"):
        save_quantized(quantized(), saved / "README.md" / "below")
    assert {path: path.read_bytes() for path in saved.iterdir()} == before


def test_mistaken_arguments_are_named(saved, tmp_path):
    with pytest.raises(InputError, match="did you mean 'compressed-tensors'"):
        save_quantized(quantized(), tmp_path / "out", format="compressed_tensors")
    with pytest.raises(InputError, match="no quantized layer"):
        save_quantized(Causal.from_config(tiny_config()), tmp_path / "out")
    with pytest.raises(InputError, match="did you mean 'plain'"):
        load_quantized(saved, kernel="plane")


@pytest.mark.slow
def test_a_new_process_loads_it_and_generates_text(llama_dir, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama_dir)
    model = quantize(Causal.from_pretrained(llama_dir), "comb", bits=4, function="asinh")
    save_quantized(model, tmp_path, tokenizer=tokenizer)
    script = (
        "import sys, quant, transformers\n"
        "tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1])\n"
        "ids = tokenizer('ba de', return_tensors='pt').input_ids\n"
        "print(tokenizer.decode(quant.load_quantized(sys.argv[1]).generate(ids, max_new_tokens=5)[0]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True
    )
    ids = tokenizer("ba de", return_tensors="pt").input_ids
    assert done.stdout.strip() == tokenizer.decode(model.generate(ids, max_new_tokens=5)[0])
