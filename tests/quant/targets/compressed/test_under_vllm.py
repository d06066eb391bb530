"""What `runs_on` says of vLLM and of transformers, against what they make of the export."""

import functools
import json
import re
from dataclasses import replace

import pytest
import torch
import transformers

from orchestrator.auto.effort import EFFORTS
from quant import load_quantized, quantize, save_quantized
from quant.errors import UnsupportedError
from quant.models.files import RECEIPT
from quant.models.loading import auto_class
from quant.models.whole import with_towers
from quant.targets.base import Conditions, Verdict
from quant.targets.compressed import COMPRESSED, container
from quant.targets.compressed.layout import CompressedLayout
from quant.targets.container import HERE
from tests import under_vllm
from tests.architectures import marked
from tests.orchestrator.command import quantsweep
from tests.served_families import FAMILIES, save_family
from tests.tiny import write_text

pytest.importorskip("compressed_tensors")

IDS = torch.randint(256, (5, 40), generator=torch.Generator().manual_seed(0))
W4, W8 = ({"method": "woq", "bits": bits, "served_scales": True} for bits in (4, 8))
G32, ASYMMETRIC, INT8 = {"group_size": 32}, {"symmetric": False}, {"activations": "int8"}
FP8, STATIC = {"method": "fp8", "activations": "fp8"}, {"static_activations": True}
ODD = ["*.altup.*"]  # the layers of Gemma 3n that `auto` leaves
SCHEMES = {
    "w4-asymmetric": W4 | G32 | ASYMMETRIC,
    "w4-rows": W4,
    **{f"w{bits}-asymmetric": W4 | G32 | ASYMMETRIC | {"bits": bits} for bits in (2, 3, 5, 6, 7, 8)},
    "awq": {"method": "awq", "bits": 4, "group_size": 64, "rounding": "gptq"},
    "mixed": {"method": "woq", "target_bits": 6.5, "allowed_bits": "4+8"} | G32,
    "head": W8 | {"layers": {"include": ["*_proj", "lm_head"]}},
    "first-block-left": W4 | G32 | {"layers": {"skip": ["*.layers.0.*"]}},
    "k-left": W4 | {"layers": {"skip": ["*.k_proj"]}},
    "experts-left": W4 | G32 | {"layers": {"skip": ["*.experts.*"]}},
    "w8a8": W8 | INT8,
    "w8a8-static": W8 | INT8 | STATIC | {"smoothquant": 0.5},
    "w8a8-rotated": W8 | INT8 | {"rotate": True, "smoothquant": 0.5},
    "w8a8-asymmetric": W8 | INT8 | ASYMMETRIC,
    "w8a8-groups": W8 | INT8 | G32,
    "w8a8-fp8": W8 | {"activations": "fp8"},
    "w4a8": W4 | G32 | INT8,
    "w4a8-asymmetric": W4 | G32 | INT8 | ASYMMETRIC,
    "w4a8-static": W4 | G32 | INT8 | STATIC,
    "w4a8-fp8": W4 | {"group_size": 128, "activations": "fp8"},
    "fp8-weights": {"method": "fp8", "served_scales": True},
    "fp8": FP8,
    "fp8-static": FP8 | STATIC,
    "kv": W8 | {"kv_cache": "fp8"},
    "fp8-kv": FP8 | {"kv_cache": "fp8"},
    "nvfp4": {"method": "nvfp4"},
    "nvfp4-w4a4": {"method": "nvfp4", "activations": "fp4"},
    "mxfp4": {"method": "mxfp4"},
    "mxfp4-w4a4": {"method": "mxfp4", "activations": "fp4"},
}
OF_EVERY_FAMILY = ("mixed", "first-block-left", "fp8-kv")
OF_STACKS = ("w4-asymmetric", "experts-left", "w8a8", "nvfp4")
OF_EXPERTS = (*OF_STACKS, "w4-rows", "w3-asymmetric", "w8-asymmetric", "w8a8-static", "w4a8", "w4a8-fp8")
OF_EXPERTS += ("fp8-weights", "fp8-static", "nvfp4-w4a4", "mxfp4")
STACKED = ("gpt_oss", "granitemoehybrid", "llama4", "gemma4_moe")
# Their blocks share a cache, and FP8's own harm would hide that of a missing scale.
SHARING = ("gemma3n_text", "gemma4_text", "gemma4")
QUICK = [
    *(("llama", name) for name in ("w3-asymmetric", "w8a8-static", "w8a8-asymmetric", "kv", "nvfp4-w4a4")),
    *(("qwen3_moe", "fp8"), ("gemma3", "w4-asymmetric"), ("qwen3_5", "mixed"), ("opt", "kv")),
    *(("gpt_oss", "mixed"), ("llama4", "w4-asymmetric"), ("granitemoehybrid", "first-block-left")),
    ("qwen3", "w8a8-rotated"),  # its head is tied
]
ALL = [
    *((family, name) for family in STACKED for name in OF_STACKS),
    *(("qwen3_moe", name) for name in OF_EXPERTS),
    *(
        (family, name)
        for name in OF_EVERY_FAMILY
        for family in FAMILIES
        if name != "fp8-kv" or family not in SHARING
    ),
    *((family, "kv") for family in SHARING),
    *(("llama", name) for name in SCHEMES if name != "experts-left"),
]
CASES = [
    *QUICK,
    *(pytest.param(*case, marks=pytest.mark.slow) for case in dict.fromkeys(ALL) if case not in QUICK),
]


@pytest.fixture(scope="module")
def vllm(tmp_path_factory):
    with under_vllm.started(tmp_path_factory.mktemp("vllm")) as logits:
        yield logits


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS[:1], use_cache=False).logits[0].float()


def kl(expected, found):
    log_p, log_q = expected.double().log_softmax(-1), found[:, : expected.shape[1]].double().log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1).mean().item()


def from_its_card(folder, layers):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)
    exec(code.replace(HERE, str(folder)), names := {})
    if any(one.expert and one.scheme and one.scheme.activations for one in layers):
        # Too few inputs would go unrounded for the KL to show it surely.
        stacks = [
            name for name, one in names["model"].named_parameters() if one.ndim == 3 and "experts" in name
        ]
        assert not stacks, "a stack of restored experts does not round its inputs"
    return names["model"]


def outcome(predict, expected, limit):
    """Whether a runtime computes what was scored, and the evidence."""
    try:
        distance = kl(expected, predict())
    except Exception as error:  # noqa: BLE001
        assert "ModuleNotFoundError" not in str(error), error  # that would be no verdict on the export
        return False, f"{type(error).__name__}: {error}"
    return distance < limit, f"a KL of {distance:.3g}, where {limit:.3g} is allowed"


@pytest.mark.parametrize("family, scheme", CASES)
def test_runs_on_names_the_runtimes_that_predict_as_scored(
    family, scheme, vllm, source, tmp_path, monkeypatch
):
    folder, settings = source(family), SCHEMES[scheme]
    original = auto_class("text", transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    layers = settings.get("layers", {})
    settings = settings | {"layers": layers | {"skip": [*layers.get("skip", []), *ODD]}}
    if (family, scheme) == ("deepseek_v3", "fp8-kv"):
        with pytest.raises(UnsupportedError, match="latent"):
            quantize(original, calibration=IDS[1:], **settings)
        return
    model = quantize(original, calibration=IDS[1:], **settings)
    layout = CompressedLayout.of(with_towers(model), model.dtype)
    verdict = Verdict.of(COMPRESSED.runtimes, layout.model)
    # The export is written, and its card has transformers' code, whatever the verdict is.
    loads = {"transformers": Conditions(dtype="bfloat16" if "fp4" in scheme else None)} | dict(verdict.loads)
    monkeypatch.setattr(container, "_judged", lambda _: (layout, Verdict(loads)))
    save_quantized(model, out := tmp_path / "export", format="compressed-tensors")
    assert layout.file_bytes() == (out / "model.safetensors").stat().st_size

    expected = logits(model)
    harm = kl(logits(original), expected)
    # A rounded activation that falls the other way changes all later ones a little.
    limit = 0.5 * harm if {"activations", "kv_cache"} & settings.keys() else 1e-3 * harm
    # transformers divides int8's range by 127.5, and runs FP4 in bfloat16.
    wider = 3 * harm if "activations" in settings else 0.5 * harm if "fp4" in scheme else limit
    found = {
        "vllm": outcome(lambda: vllm(out, IDS[0]), expected, limit),
        "transformers": outcome(lambda: logits(from_its_card(out, layout.model.layers)), expected, wider),
    }
    if (family, scheme) == ("llama", "w8a8-asymmetric"):
        assert "does not support asymmetric" in found["vllm"][1]
    wrong = {name: why for name, (agrees, why) in found.items() if agrees != (name in verdict.loads)}
    assert not wrong, "\n".join([*(f"{name}: {why}" for name, why in wrong.items()), *verdict.notes])


@pytest.mark.parametrize(
    "family",
    marked(
        ["qwen3_moe", "gemma3n_text", "gpt_oss", "llama4", "granitemoehybrid", "gemma4_moe"], ["qwen3_moe"]
    ),
)
def test_auto_writes_what_vllm_serves_as_scored(family, vllm, source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    small = replace(
        EFFORTS["low"], window=32, test_tokens=64, calibration_windows=4, validation_windows=3, tune=1
    )
    monkeypatch.setitem(EFFORTS, "low", small)
    flags = [
        "--data",
        write_text("notes.txt"),
        "--only-data",
        "--effort",
        "low",
        "--in-process",
        "--out",
        "out",
    ]
    done = quantsweep("auto", source(family), "--for", "vllm", *flags)
    assert done.code == 0, done.err
    receipt = json.loads((tmp_path / "out" / RECEIPT).read_text())
    assert quantsweep("export", receipt["trial_id"], "packed").code == 0
    assert kl(logits(load_quantized("packed")), vllm(tmp_path / "out", IDS[0])) < 1e-6
    left = "stay unquantized, and hold"
    assert (
        (left in done.err) == (left in (tmp_path / "out/README.md").read_text()) == (family == "gemma3n_text")
    )
