"""Sweeps of the MLX methods, their exports under real mlx-lm, and the commands around them."""

import json
import shutil
import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from orchestrator.query.labels import trial_name
from orchestrator.spec.flags import spec_from_flags
from quant import quantize, save_quantized
from quant.algorithms.calibration.shared import Calibration
from quant.config import MethodConfig
from quant.errors import UnsupportedError
from quant.export.receipt import read_receipt
from quant.export.runtimes import run_export
from quant.methods.whole_file import weigh_lookups
from quant.methods.work import Work
from quant.models.original import Original
from quant.targets.mlx import WIDTHS
from quant.targets.safetensors_file import safetensors_bytes
from tests.architectures import random_model
from tests.exports import IDS, command, export, logits, perplexity, sweep
from tests.llama_cpp import load_model, sample_text, tiny_gguf_model
from tests.mlx_lm import convert, served_logits

SIZES = dict(hidden_size=128, intermediate_size=192, num_hidden_layers=1, vocab_size=737)
BUDGET_MB = 0.14


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    """The folder, and each row with its export and its perplexity under mlx-lm. The last has swapped nibbles."""
    folder = tmp_path_factory.mktemp("mlx")
    model = tiny_gguf_model(folder / "model", dtype="bfloat16", tie_word_embeddings=True, **SIZES)
    methods = [
        {"method": "mlx", "bits": list(WIDTHS)},
        {"method": "mlx", "bits": 3, "group_size": [32, 128], "fold_scales": True},
        {"method": "mlx", "target_mb": BUDGET_MB, "fold_scales": True, "tune": [0, 8]},
        {"method": "mlx_convert", "bits": 4},
    ]
    with pytest.MonkeyPatch.context() as patch:
        for name in ("mlx", "mlx.core", "mlx_lm"):  # so that importing them fails
            patch.setitem(sys.modules, name, None)
        patch.setattr("transformers.utils.generic._is_mlx_available", False, raising=False)
        rows = {(r.method, r.bits, r.params): r for r in sweep(folder, model, *methods) if r.method != "base"}
        exports = {key: export(folder, row, "mlx") for key, row in rows.items()}
    swapped = exports["swapped"] = shutil.copytree(exports["mlx", 4, "fixed"], folder / "swapped")
    tensors = load_file(swapped / "model.safetensors")
    for name, words in tensors.items():
        if words.dtype == torch.uint32:
            tensors[name] = (words.view(torch.uint8) << 4 | words.view(torch.uint8) >> 4).view(torch.uint32)
    save_file(tensors, folder / "swapped.safetensors")
    (folder / "swapped.safetensors").replace(swapped / "model.safetensors")
    tokenizer = AutoTokenizer.from_pretrained(model)
    ids = torch.tensor(tokenizer((folder / "0.txt").read_text()).input_ids[:128]).view(2, 64)
    perplexities = {
        key: torch.nn.functional.cross_entropy(torch.from_numpy(found)[:, :-1].mT, ids[:, 1:]).exp().item()
        for key, found in zip(exports, served_logits(exports.values(), ids), strict=True)
    }
    return folder, rows, exports, perplexities


def test_mlx_lm_gives_each_row_its_perplexity_and_its_file_has_its_size(swept):
    _, rows, exports, perplexities = swept
    assert {bits for method, bits, params in rows if (method, params) == ("mlx", "fixed")} == set(WIDTHS)
    for key, row in rows.items():
        assert perplexities[key] == pytest.approx(row.perplexity, rel=1e-4), key
        assert (exports[key] / "model.safetensors").stat().st_size == round(row.file_size_mb * 1e6)
        assert list(row.runs_on) == ["mlx"] and row.kernel == "simulated"


def test_swapped_nibbles_fail(swept):
    _, rows, exports, perplexities = swept
    assert perplexities["swapped"] != pytest.approx(rows["mlx", 4, "fixed"].perplexity, rel=0.05)
    run = run_export(exports["swapped"], read_receipt(exports["swapped"]))
    assert run.failed and "Under mlx-lm its predictions are not the scored model's" in run.sentence


def test_more_bits_and_calibration_lower_the_kl(swept):
    rows = swept[1]
    kls = [rows["mlx", bits, "fixed"].kl_divergence for bits in WIDTHS]
    assert all(finer < coarser / 2 for coarser, finer in pairwise(kls))
    ours, theirs = rows["mlx", 4, "fixed"], rows["mlx_convert", 4, "fixed"]
    assert ours.kl_divergence < theirs.kl_divergence and ours.file_size_mb == theirs.file_size_mb
    assert (ours.bits_per_weight, ours.group_size) == (4.5, 64)


def test_a_budget_is_filled_with_types_that_the_config_names(swept):
    _, rows, exports, _ = swept
    key = next(key for key in rows if key[2] == f"{BUDGET_MB}MB_fold")
    assert 0.98 * BUDGET_MB <= rows[key].file_size_mb <= BUDGET_MB and len(set(rows[key].layer_types)) > 1
    settings = json.loads((exports[key] / "config.json").read_text())["quantization"]
    for layer, name in zip(rows[key].layer_errors, rows[key].layer_types, strict=True):
        own = settings.get(layer["name"].replace("lm_head", "model.embed_tokens"), settings)
        assert name == f"{own['bits']}bit_g{own['group_size']}"


def test_a_budget_is_not_shown_as_a_width(swept):
    names = {trial_name(row._asdict()) for row in swept[1].values()}
    assert {f"mlx, {BUDGET_MB}MB_fold", "mlx, 4 bits"} <= names


def test_a_group_that_does_not_divide_a_layer_is_narrowed(swept):
    row = swept[1]["mlx", 3, "fixed_g128_fold"]
    assert sorted(row.layer_types) == ["3bit_g128"] * 7 + ["3bit_g64"]
    assert "have smaller groups: model.layers.0.mlp.down_proj." in row.notes


def test_verify_says_when_mlx_lm_is_missing(swept, monkeypatch, capsys):
    monkeypatch.setattr("quant.targets.mlx.container.find_spec", lambda name: None)
    assert command("verify", swept[2]["mlx", 4, "fixed"]) == 0
    assert "not run under mlx-lm, because it is not installed" in capsys.readouterr().out


def test_a_row_that_is_quantized_again_gives_the_same_file(swept, tmp_path, monkeypatch):
    folder, rows, exports, _ = swept
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "empty"))
    key = next(key for key in rows if key[2].endswith("tune8"))
    assert command("export", rows[key].trial_id, tmp_path / "again", "--results", folder / "results") == 0
    assert (tmp_path / "again/model.safetensors").read_bytes() == (
        exports[key] / "model.safetensors"
    ).read_bytes()


def test_the_hf_format_takes_a_row_too(swept):
    folder, row = swept[0], swept[1]["mlx", 3, "fixed_g32_fold"]
    out = export(folder, row, "hf")
    assert perplexity(load_model(out), AutoTokenizer.from_pretrained(out), folder) == pytest.approx(
        row.perplexity, rel=1e-4
    )


def test_other_containers_and_methods_are_refused(swept, tmp_path, capsys):
    folder, rows, _, _ = swept
    for format in ("packed", "gguf", "compressed-tensors"):
        words = rows["mlx", 4, "fixed"].trial_id, tmp_path / "out", "--format", format
        assert command("export", *words, "--results", folder / "results") == 2
        assert not (tmp_path / "out").exists()
    with pytest.raises(ValueError, match="holds only what the methods mlx and mlx_convert make"):
        save_quantized(quantize(random_model("llama"), "woq", bits=4), tmp_path / "out", format="mlx")


def test_the_bits_flag_passes_over_a_budget():
    spec = spec_from_flags(["phi"], ["pydoc"], ["mlx,target_mb=80", "woq"], ["4"])
    assert [entry.get("bits") for entry in spec.methods] == [None, [4]]


def test_bad_settings_are_refused():
    with pytest.raises(ValueError, match="mlx does 2, 3, 4, 5, 6, 8 bits"):
        MethodConfig(method="mlx", bits=7)
    with pytest.raises(UnsupportedError, match="groups of 32, 64 or 128 weights, and group_size is 16"):
        quantize(random_model("llama"), "mlx", bits=4, group_size=16, calibration=IDS)
    with pytest.raises(UnsupportedError, match="smallest MLX file takes"):
        quantize(random_model("llama"), "mlx", target_mb=0.001, calibration=IDS)


def test_experts_share_a_type_and_no_header_passes_the_budget(tmp_path):
    model, folders, expected = random_model("qwen3_moe", num_hidden_layers=1), [], []
    loose = quantize(model, "mlx", target_mb=0.04, calibration=IDS)
    save_quantized(loose, tmp_path / "loose", format="mlx")
    size = (tmp_path / "loose/model.safetensors").stat().st_size
    for budget in (size, size - 1):
        quantized = quantize(model, "mlx", target_mb=budget / 1e6, calibration=IDS)
        save_quantized(quantized, folder := tmp_path / str(budget), format="mlx")
        assert 0.95 * budget < (folder / "model.safetensors").stat().st_size <= budget
        folders.append(folder), expected.append(logits(quantized))
    np.testing.assert_allclose(served_logits(folders, IDS), expected, atol=1e-3)


def test_lookups_in_scaled_embeddings_cost_what_they_would_in_the_same_model_without_the_scale():
    costs = []
    for scale in (8.0, 1.0):
        model = random_model("gemma3_text")
        table = model.get_input_embeddings()
        table.embed_scale.fill_(scale)
        model.model.layers[0].register_forward_pre_hook(lambda _, x, more=8 / scale: (x[0] * more, *x[1:]))
        original = Original(model, torch.float32, torch.float32, torch.device("cpu"))
        work = Work(original=original, layers=[], calibration=Calibration([{"input_ids": IDS}]))
        weigh_lookups(method := SimpleNamespace(seed=0), work)
        costs.append(method.lookup_cost)
    torch.testing.assert_close(*costs, rtol=0.05, atol=0)


def test_mlx_convert_writes_the_tensors_of_the_real_converter(tmp_path):
    cases = [("llama", "bfloat16", bits, 64, {"intermediate_size": 96}) for bits in WIDTHS]
    cases += [("granite", "float16", 4, 32, {}), ("gpt2", "float32", 3, 32, {"intermediate_size": None})]
    models, jobs = [], []
    for n, (family, dtype, bits, size, changes) in enumerate(cases):
        source = tiny_gguf_model(tmp_path / f"source{n}", family, "gpt-2", dtype=dtype, **changes)
        model = load_model(source).to(getattr(torch, dtype))
        models.append(quantize(model, "mlx_convert", bits=bits, group_size=size))
        # mlx-lm reads the keys and the names that published checkpoints have.
        config = json.loads((source / "config.json").read_text()) | {"n_ctx": 1024, "rope_theta": 1e4}
        (source / "config.json").write_text(json.dumps(config))
        tensors = load_file(source / "model.safetensors")
        save_file(
            {name.removeprefix("transformer."): each for name, each in tensors.items()}, tmp_path / "new"
        )
        (tmp_path / "new").replace(source / "model.safetensors")
        jobs.append((source, tmp_path / f"theirs{n}", {"q_bits": bits, "q_group_size": size}))
    convert(*jobs)
    for n, model in enumerate(models):
        save_quantized(model, tmp_path / f"ours{n}", format="mlx")
        ours, theirs = (load_file(tmp_path / f"{side}{n}/model.safetensors") for side in ("ours", "theirs"))
        assert ours.keys() == theirs.keys()
        for name, tensor in ours.items():
            assert tensor.dtype == theirs[name].dtype and torch.equal(tensor, theirs[name]), (cases[n], name)


def test_the_size_of_a_file_with_words_among_floats(tmp_path):
    shapes = {"a": (torch.bfloat16, (3,)), "b": (torch.uint32, (500,)), "c": (torch.float32, (2,))}
    save_file(
        {name: torch.zeros(shape, dtype=dtype) for name, (dtype, shape) in shapes.items()}, tmp_path / "f"
    )
    assert safetensors_bytes(shapes) == (tmp_path / "f").stat().st_size


def test_auto_best_and_verify(tmp_path, monkeypatch, capsys):
    pytest.importorskip("mlx.core")
    monkeypatch.chdir(tmp_path)
    tiny_gguf_model(tmp_path / "model", dtype="bfloat16", num_hidden_layers=1)
    (tmp_path / "text.txt").write_text(sample_text(0, 12000))
    flags = "--data", "text.txt", "--only-data", "--in-process", "--out", "pick"
    assert command("auto", "model", "--for", "mlx", *flags) == 0
    assert command("best", "--for", "mlx") == 0
    out = " ".join(capsys.readouterr().out.split())
    for words in (
        "mlx_lm.server --model ./pick",
        "Under mlx-lm its predictions are the scored model's",
        "The usual row imitates mlx_lm.convert -q",
        "--format mlx",
    ):
        assert words in out
    assert "mlx_lm.generate --model" in (tmp_path / "pick/README.md").read_text()
