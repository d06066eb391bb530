"""The layers that `auto` leaves unquantized, and the experts that it splits."""

import pytest
import torch
import transformers

from orchestrator.auto.candidates import choose_candidates
from orchestrator.auto.request import Request
from orchestrator.choice.goal import Goal
from quant import quantize, save_quantized
from quant.config import ModelConfig
from quant.errors import InputError
from quant.models.sources import resolve_model
from quant.runtime.shipping import unquantized_note
from quant.runtime.skeleton import Skeleton
from tests.architectures import save_model
from tests.served_families import save_family

pytest.importorskip("compressed_tensors")


def planned(folder, runtime):
    skeleton = Skeleton(resolve_model(ModelConfig(name="m", path=str(folder))), "cpu")
    return skeleton, choose_candidates(skeleton, Request(Goal(runtime)))


@pytest.mark.parametrize(
    "family, runtime, left, symmetric",
    [
        ("gemma3n_text", "vllm", ["correction_coefs", "modality_router", "prediction_coefs"], False),
        ("gpt_oss", "vllm", [], True),
        ("llama4", "vllm", [], True),
        ("granitemoehybrid", "vllm", [], True),
        ("gemma4_moe", "vllm", [], False),
        ("gpt_oss", "sglang", ["down_proj", "gate_up_proj"], True),
    ],
)
def test_only_what_the_runtime_cannot_take_is_left(family, runtime, left, symmetric, tmp_path):
    skeleton, candidates = planned(save_family(tmp_path, family), runtime)
    assert sorted(pattern.rpartition(".")[2] for pattern in skeleton.selection.skip) == left
    assert all(name in " ".join(skeleton.notes) for name in left) and bool(skeleton.notes) == bool(left)
    assert all(entry.get("symmetric", True) for entry in candidates.entries) == symmetric
    assert candidates.usual["group_size"]


def test_a_model_of_which_nothing_would_be_quantized_is_still_refused(tmp_path):
    with pytest.raises(InputError, match=r"loads no quantized export.*is not an nn\.Linear"):
        planned(save_model(tmp_path, "gpt2"), "vllm")


def test_the_note_counts_each_left_weight_once():
    model = torch.nn.Sequential(torch.nn.Linear(10, 10, bias=False), torch.nn.Linear(10, 30, bias=False))
    note = unquantized_note(model, ["0", "*0", "absent"])
    assert note == "The layers 0, *0 stay unquantized, and hold 25.0% of the weights."
    assert unquantized_note(model, ["absent"]) is None


@pytest.mark.parametrize(
    "family, activations",
    [
        ("gpt_oss", "none"),
        ("gpt_oss", "int8"),
        ("llama4_text", "none"),
        ("granitemoe", "none"),
        ("gemma4_moe", "none"),
    ],
)
def test_split_experts_are_read_back_into_their_stacks(family, activations, tmp_path):
    from quant.targets.compressed.reader import read_compressed

    original = transformers.AutoModelForCausalLM.from_pretrained(save_family(tmp_path / "model", family))
    model = quantize(original, bits=8, activations=activations, served_scales=True)
    save_quantized(model, tmp_path / "out", format="compressed-tensors")
    checkpoint = read_compressed([tmp_path / "out/model.safetensors"], original, torch.float32)
    stacks = [name for name, one in original.named_parameters() if one.ndim == 3]
    assert len(stacks) >= 2
    for name in stacks:
        torch.testing.assert_close(checkpoint.read(name), model.get_submodule(name).tensor())
        assert checkpoint.encodings[name].bits == 8
