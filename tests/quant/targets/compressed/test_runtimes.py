"""The verdicts on Llama-3-8B's shapes, each as the source of vLLM 0.35 or SGLang 1.0.1 gives it."""

import dataclasses

import pytest
import torch
from pydantic import ValidationError

from quant.config import MethodConfig
from quant.targets.base import Verdict
from quant.targets.compressed import COMPRESSED
from quant.targets.compressed.layout import served_model
from quant.targets.compressed.schemes import Scheme, ServedLayer, ServedModel
from tests.architectures import random_model

LLAMA = ServedModel("LlamaForCausalLM", "bfloat16", True, False, False, heads=32, kv_heads=8, head_size=128)
ALL = "TP 1/2/4/8"


def verdict_on(scheme, parent="mlp", width=14336, hidden=4096, **changes):
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    layers = [ServedLayer(f"layers.0.{parent}.{name}", *shape, scheme) for name, shape in shapes.items()]
    return Verdict.of(COMPRESSED.runtimes, dataclasses.replace(LLAMA, layers=layers, **changes))


def judged(scheme, **changes):
    verdict = verdict_on(scheme, **changes)
    runs_on, notes = verdict.runs_on, verdict.notes
    return runs_on[0] if runs_on and runs_on[0].startswith("vllm") else notes[0]


@pytest.mark.parametrize(
    "scheme, changes, expected",
    [
        (Scheme("int", 4, 128), {}, f"vllm (SM80+, {ALL})"),
        (Scheme("int", 4, 128), {"width": 11008}, "vllm (SM80+, TP 1/2)"),
        (Scheme("int", 4, 128), {"heads": 28, "kv_heads": 4, "dtype": "float16"}, "vllm (SM75+, TP 1/2/4)"),
        (Scheme("int", 4, 8), {}, "from 16 up, not 8"),
        (Scheme("int", 8, None, True, "int8", True), {}, f"vllm (SM80 to SM90, {ALL})"),
        (Scheme("int", 8, 128, True, "int8", True), {}, "static activations need"),
        (Scheme("int", 4, 128, True, "int8"), {}, f"vllm (SM80+, {ALL}, --linear-backend humming)"),
        (Scheme("int", 8, 128, False, "int8"), {}, "only if they are symmetric"),
        (Scheme("int", 4, 128, True, "fp8"), {}, f"vllm (SM90, {ALL})"),
        (Scheme("int", 4, 64, True, "fp8"), {}, "in groups of 128"),
        (Scheme("fp8", 8, None, True, "fp8"), {"kv_cache": True}, f"vllm (SM89+, {ALL})"),
        (Scheme("fp8", 8), {"kv_cache": True, "head_size": 96}, f"vllm (SM89+, {ALL})"),
        (Scheme("nvfp4", 4, 16, True, "nvfp4", True), {}, f"vllm (SM100+, {ALL})"),
        (Scheme("mxfp4", 4, 32), {}, f"vllm (SM80 to SM90, {ALL})"),
        (Scheme("fp8", 8, None, True, "fp8", True), {"parent": "experts.0"}, "need dynamic activations"),
        (Scheme("int", 4, 128, True, "int8"), {"parent": "experts.0"}, "only with symmetric int8"),
        (None, {"kv_cache": True, "architecture": "Lfm2ForCausalLM"}, "no place for the scales"),
        (None, {"kv_cache": True, "kv_number": "int8"}, "its KV cache is not FP8"),
        (None, {"architecture": "MptForCausalLM"}, "does not serve MptForCausalLM"),
    ],
)
def test_vllm(scheme, changes, expected):
    assert expected in judged(scheme, **changes)


@pytest.mark.parametrize(
    "scheme, changes, expected",
    [
        (Scheme("int", 4, 128, False), {}, f"sglang (SM80+, {ALL})"),
        (Scheme("int", 8, 128), {"width": 11008}, "sglang (SM80+, TP 1/2)"),
        (Scheme("int", 4, 128), {"dtype": "float32"}, f"sglang (SM80+, {ALL}, bfloat16)"),
        (Scheme("int", 3, 128), {}, "only of 4 bits"),
        (Scheme("int", 8, 128, False), {}, "or of 8 symmetric ones"),
        (Scheme("int", 4, 16), {}, "not 16"),
        (Scheme("int", 4, 64), {"hidden": 576, "width": 960}, "no kernel for the 960 inputs and 576 outputs"),
        (Scheme("int", 8, None, True, "int8"), {}, f"sglang (SM80+, {ALL})"),
        (Scheme("int", 8, None, True, "int8", True), {}, "only as dynamic W8A8"),
        (Scheme("int", 4, 128, True, "int8"), {}, "only as dynamic W8A8"),
        (Scheme("fp8", 8, None, True, "fp8"), {}, f"sglang (SM89+, {ALL})"),
        (Scheme("fp8", 8), {"parent": "experts.0"}, "need dynamic FP8 activations"),
        (Scheme("nvfp4", 4, 16, True, "nvfp4", True), {}, f"sglang (SM100+, {ALL})"),
        (Scheme("mxfp4", 4, 32, True, "mxfp4"), {}, "activations unquantized"),
        (Scheme("fp8", 8), {"kv_cache": True, "head_size": 16}, "heads of 32"),
    ],
)
def test_sglang(scheme, changes, expected):
    verdict = verdict_on(scheme, **changes)
    assert expected in " ".join([*verdict.runs_on, *verdict.unnoted])
    assert ("sglang" in verdict.loads) != bool(verdict.unnoted) and "SGLang" not in " ".join(verdict.notes)


def test_each_setting_for_serving_has_its_suffix_and_none_is_no_setting():
    given = {"activations": "INT8", "static_activations": True, "smoothquant": "true", "kv_cache": "FP8"}
    config = MethodConfig(method="woq", target_bits=6, allowed_bits="8 + 4", **given)
    assert config.params_label == "fixed_tb6.0_4+8_a-int8_static_sq0.5_kv-fp8"
    assert MethodConfig(method="nf4", activations=None, kv_cache="None") == MethodConfig(method="nf4")


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"method": "nvfp4", "activations": "fp8"}, "nvfp4 takes activations: none or fp4"),
        ({"method": "fp8", "smoothquant": 0.5}, "goes with quantized activations"),
        ({"method": "fp8", "kv_cache": "int8"}, "'none', 'fp8'"),
        ({"method": "fp8", "kv_cache": "q8_0"}, "fp8 takes kv_cache: none or fp8"),
        ({"method": "gguf", "type": "Q4_0", "kv_cache": "fp8"}, "none or q8_0 or q4_0"),
        ({"method": "woq", "target_bits": 5, "allowed_bits": 4}, r"as in 4\+8"),
        ({"method": "woq", "bits": 4, "allowed_bits": "4+8"}, "goes with target_bits"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        MethodConfig(**settings)


@pytest.mark.parametrize(("family", "noted"), [("ministral3", True), ("llama", False)])
def test_a_scaling_of_queries_that_vllm_ignores_is_noted(family, noted):
    verdict = Verdict.of(COMPRESSED.runtimes, served_model(random_model(family), torch.bfloat16, []))
    assert "vllm" in verdict.loads
    assert any("differ past 32 tokens" in note for note in verdict.notes) is noted
