"""Any architecture is written through an unquantized GGUF file of the same model."""

import json
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

from orchestrator.spec import SweepSpec
from orchestrator.spec.flags import spec_from_flags
from quant.errors import InputError
from quant.runtime.session import Session
from quant.targets.gguf.arranging import arranged
from quant.targets.gguf.description import describe
from quant.targets.gguf.listing import value_of
from quant.targets.gguf.matching import match
from quant.targets.gguf.writer import write_gguf
from tests.families import TEMPLATED, loaded, tiny_family
from tests.gguf_trials import LIMIT, shipped
from tests.llama_cpp import export_unquantized, run
from tests.orchestrator.command import quantsweep
from tests.tiny import tiny_trial


def own_template(folder, path, model=None, float_type="F32"):
    """A template that needs no converter."""
    model = model or loaded(folder)
    description = describe(model, folder, float_type)
    write_gguf(path, description, {}, float_type, lambda tensor: value_of(model, tensor.parameter))
    return path


def row_of(folder, texts, template):
    return Session("cpu").run(*tiny_trial(folder, *texts, template=template, method="gguf", type="Q8_0"))


def metadata(path):
    own = ("GGUF.", "general.file_type", "general.quantization_version")
    fields = gguf.GGUFReader(path).fields.items()
    return {key: (field.types, field.contents()) for key, field in fields if not key.startswith(own)}


@pytest.mark.parametrize("family", TEMPLATED)
def test_llama_cpp_predicts_what_was_scored(folder_of, converters, texts, tmp_path, family):
    template = converters[family]
    made = shipped(
        folder_of(family), texts, tmp_path / "out", template=template, type="Q4_0", fold_scales=True
    )
    assert made.kl() < LIMIT < made.row.kl_divergence
    assert metadata(made.file) == metadata(template)
    assert made.types.keys() == {tensor.name for tensor in gguf.GGUFReader(template).tensors}
    assert made.types["blk.1.attn_output.weight"] == "Q4_0" and "within a KL" in made.row.notes
    assert ("no plain copies" in made.row.notes) == (family == "DeepSeek-V3")
    if family == "DeepSeek-V3":
        assert "2 attn_k_b in F32, 2 attn_v_b in F32" in made.row.notes
        assert made.types["blk.1.ffn_up_exps.weight"] == "Q4_0"
    assert quantsweep("verify", tmp_path / "out").code == 0


def test_no_code_of_the_export_names_those_families():
    code = "".join(path.read_text() for path in Path(__file__).parents[4].glob("quant/targets/gguf/**/*.py"))
    assert "qwen" in code and not any(name in code.lower() for name in ("olmo", "lfm", "deepseek"))


@pytest.mark.parametrize("family", ["Gemma 3", "GPT-OSS", "Qwen3.5", "Mixtral"])
def test_rows_are_found_however_the_converter_moved_them(folder_of, converters, family):
    model, held = loaded(folder_of(family)), gguf.GGUFReader(converters[family]).tensors
    matches, data = match(model, held), {tensor.name: tensor.data for tensor in held}
    assert matches.retrained is None and matches.share > 0.9
    for tensor in matches.tensors:
        values = [value_of(model, name) for name in tensor.parameters]
        assert np.allclose(arranged(tensor, values), data[tensor.name], 1e-6), tensor.name
    assert any(tensor.others for tensor in matches.tensors) == family.startswith("Qwen3.5")


@pytest.mark.parametrize(
    ("method", "settings"), [("llama_quantize", {"type": "Q4_K_M"}), ("gguf", {"target_mb": 0.23})]
)
def test_the_other_ways_to_choose_types_work(folder_of, converters, texts, tmp_path, method, settings):
    family = "DeepSeek-V3"
    made = shipped(
        folder_of(family), texts, tmp_path / "out", method, template=converters[family], **settings
    )
    assert made.kl() < LIMIT
    assert made.file.stat().st_size <= settings.get("target_mb", 1) * 1e6


def test_a_tensor_that_joins_two_parameters_has_one_type(folder_of, converters, texts, tmp_path):
    """Build 9222 cannot run these tensors, so the file is read back."""
    folder, template = folder_of("Qwen3.5"), converters["Qwen3.5"]
    made = shipped(folder, texts, tmp_path / "out", template=template, target_mb=0.43)
    assert made.types["blk.0.attn_qkv_gate.weight"] != "F32" and "3 ssm_out in F32" in made.row.notes
    assert made.types["blk.4.attn_q.weight"] == "Q8_0"
    again = Session("cpu").run(*tiny_trial(folder, texts[0], method="checkpoint", path=str(made.file)))
    assert again.kl_divergence == pytest.approx(made.row.kl_divergence, rel=1e-3), again.error


def test_a_16_bit_template_in_parts_with_equal_rows_gives_the_built_in_tensors(texts, tmp_path):
    model = loaded(folder := tiny_family(tmp_path / "model", "Llama 3"))
    model.model.layers[0].self_attn.q_proj.weight[::5] = 0
    model.save_pretrained(folder)
    whole = own_template(folder, tmp_path / "whole.gguf", model, "BF16")
    run("llama-gguf-split", "--split-max-tensors", 12, whole, tmp_path / "part")
    template = min(tmp_path.glob("part-*"))
    through, direct = (
        shipped(folder, texts, tmp_path / name, template=given, type="Q4_0", fold_scales=True)
        for name, given in (("through", template), ("direct", None))
    )
    for one, other in zip(*(sorted(gguf.GGUFReader(x.file).tensors) for x in (through, direct)), strict=True):
        assert one.name == other.name and np.array_equal(one.data, other.data), one.name


@pytest.mark.parametrize(
    "tuned", ["layers.1.self_attn.q_proj.weight", "layers.0.input_layernorm.weight", None]
)
def test_another_models_file_is_refused(folder_of, texts, tmp_path, tuned):
    folder = folder_of("Llama 3")
    other = loaded(folder if tuned else tiny_family(tmp_path / "other", "Llama 3", seed=1))
    if tuned:
        weight = value_of(other.model, tuned)
        weight.data = weight + 0.03 * weight.std() * torch.randn(weight.shape)
    row = row_of(folder, texts, own_template(folder, tmp_path / "other.gguf", other))
    assert row.status == "failed" and "was not made from the model" in row.error


def test_a_header_that_does_not_suit_stops_the_run_before_it_starts(folder_of, texts, tmp_path):
    deeper = export_unquantized(folder_of("SmolLM3"), tmp_path / "deeper.gguf")
    run(
        "llama-quantize",
        export_unquantized(folder_of("Llama 3"), tmp_path / "a.gguf"),
        tmp_path / "q.gguf",
        "Q8_0",
    )
    (tmp_path / "cut.gguf").write_bytes(deeper.read_bytes()[:3000])
    (tmp_path / "text.gguf").write_text("some text")
    causes = {
        "deeper": "it has 4 blocks",
        "q": "quantized already",
        "cut": "damaged",
        "text": "not a GGUF file",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            settings = dict(template=tmp_path / f"{name}.gguf", method="gguf", type="Q8_0")
            Session("cpu").check(*tiny_trial(folder_of("Llama 3"), *texts, **settings))


def test_a_setting_that_the_template_lacks_is_found_by_llama_cpp(folder_of, texts, tmp_path, monkeypatch):
    run("llama-perplexity", "--version")
    template = own_template(folder_of("Qwen3-MoE"), tmp_path / "template.gguf")
    folder = shutil.copytree(folder_of("Qwen3-MoE"), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"norm_topk_prob": False}))
    row = row_of(folder, texts, template)
    assert row.status == "skipped" and "ignored an unusual setting" in row.error
    monkeypatch.setenv("QUANTSWEEP_LLAMA_CPP", str(tmp_path))
    assert "predictions were not checked" in row_of(folder, texts, template).notes


def test_its_content_is_part_of_the_id_of_gguf_trials_alone(folder_of, texts, tmp_path):
    folder = folder_of("Llama 3")
    first, second = (own_template(folder, tmp_path / f"{kind}.gguf", None, kind) for kind in ("F32", "F16"))
    copy = shutil.copy(first, tmp_path / "copy.gguf")

    def ids(**method):
        return [
            tiny_trial(folder, *texts, template=t, **method)[0].trial_id for t in (None, first, second, copy)
        ]

    assert len(set(ids(method="gptq", bits=4))) == 1
    assert len(set(found := ids(method="gguf", type="Q8_0"))) == 3 and found[1] == found[3]
    planned = tiny_trial(folder, *texts, template=copy, method="gguf", type="Q8_0")
    shutil.copy(second, copy)
    assert f"the gguf_template {copy} is not the one that was planned" in Session("cpu").run(*planned).error


def test_a_spec_and_a_flag_name_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("t.gguf").touch()

    def located(template):
        entry = {"path": "phi", "gguf_template": template}
        spec = {"models": [entry], "datasets": ["pydoc"], "methods": [{"method": "gguf", "type": "Q8_0"}]}
        return SweepSpec.from_dict(spec).models[0].gguf_template

    flagged = spec_from_flags(["phi"], ["pydoc"], ["gguf,type=Q8_0"], gguf_template="t.gguf")
    assert located("t.gguf") == flagged.models[0].gguf_template == str(tmp_path / "t.gguf")
    assert located("owner/repository/t.gguf") == "owner/repository/t.gguf"
    for wrong, cause in {
        "./none.gguf": "there is no",
        ".": "must name a GGUF",
        "a/b": "must name a GGUF",
    }.items():
        with pytest.raises(InputError, match=cause):
            located(wrong)
    assert "does not go with" in quantsweep("auto", "phi", "--for", "vllm", "--gguf-template", "t.gguf").err


@pytest.mark.slow
def test_auto_gives_the_commands_and_then_finishes(folder_of, converters, texts, tmp_path):
    flags = ["--data", texts[1], "--only-data", "--in-process", "--results", tmp_path / "results"]
    command = ["auto", folder_of("OLMo 2"), *flags, "--out", tmp_path / "out"]
    refused = quantsweep(*command)
    assert refused.code == 2 and "convert_hf_to_gguf.py" in refused.err and "--gguf-template" in refused.err
    done = quantsweep(*command, "--gguf-template", converters["OLMo 2"])
    assert done.code == 0, done.err
    assert metadata(next((tmp_path / "out").glob("*.gguf"))) == metadata(converters["OLMo 2"])
