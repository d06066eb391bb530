"""The compressed-tensors format that vLLM serves."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from quant.errors import InputError, UnsupportedError
from quant.targets.compressed.layout import CompressedLayout
from quant.targets.compressed.runtimes import Verdict, verdict
from quant.targets.compressed.schemes import Scheme
from quant.targets.plain.container import plain_copy

HOLDS = "That format holds linear layers of plain integers, FP8 or FP4"
_FP4 = {
    "nvfp4": {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    "mxfp4": {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
}


def refusal(cause: str) -> InputError:
    """The error for a model whose compressed-tensors export nothing would load. `cause` is whole sentences."""
    return InputError(
        f"no runtime would load this model as compressed-tensors. {cause} The packed format holds it"
    )


def judged(model: Any) -> tuple[CompressedLayout, Verdict]:
    """A model's layout and the runtimes that load it, of which there must be one."""
    try:
        layout = CompressedLayout.of(model, model.dtype)
    except UnsupportedError as cause:
        raise refusal(f"{HOLDS}, but {cause}.") from None
    if not (found := verdict(layout.model)).runs_on:
        raise refusal(" ".join(found.notes))
    return layout, found


def write_compressed(model: Any, folder: Path) -> None:
    layout, _ = judged(model)
    plain = plain_copy(model, {})
    plain.config.quantization_config = _config(layout, model)
    plain.save_pretrained(folder, state_dict=layout.state(), save_original_format=False)


def _config(layout: CompressedLayout, model: Any) -> dict[str, Any]:
    """The commonest scheme is that of every `Linear`. The others, and the head, name their layers."""
    members: dict[Any, list[str]] = defaultdict(list)
    heads: list[str] = []
    for layer, path, *_ in layout.pieces:
        names = [layer.name] if layer.expert else [layer.name, path]
        members[layer.scheme] += names
        heads += names if model.get_submodule(path) is model.get_output_embeddings() else []
    commonest = max(members, key=lambda scheme: len(members[scheme]))
    members[commonest] = ["Linear", *(name for name in heads if name in members[commonest])]
    containers = {scheme.container for scheme in members}
    return {
        "quant_method": "compressed-tensors",
        "format": containers.pop() if len(containers) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": {"targets": list(dict.fromkeys(names)), **_group(scheme)}
            for number, (scheme, names) in enumerate(members.items())
        },
        "kv_cache_scheme": _numbers("fp8", 8, "tensor") if layout.model.kv_cache else None,
        "ignore": layout.ignored,
    }


def _group(scheme: Scheme) -> dict[str, Any]:
    weights = _numbers(scheme.number, scheme.bits, "group" if scheme.group_size else "channel")
    inputs = None
    if number := scheme.activations:
        inputs = _numbers(number, 4 if number in _FP4 else 8, "tensor" if scheme.static else "token")
        inputs["dynamic"] = "local" if number == "nvfp4" else not scheme.static
    return {
        "weights": weights | {"group_size": scheme.group_size, "symmetric": scheme.symmetric},
        "input_activations": inputs,
        "format": scheme.container,
    }


def _numbers(number: str, bits: int, strategy: str) -> dict[str, Any]:
    kind = "int" if number.startswith("int") else "float"
    common = {"num_bits": bits, "type": kind, "symmetric": True, "strategy": strategy, "dynamic": False}
    return common | _FP4.get(number, {})
