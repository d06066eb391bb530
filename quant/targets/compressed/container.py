"""The compressed-tensors format, which servers load."""

import shlex
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from quant.config import MethodConfig
from quant.config.catalog import method_info
from quant.config.trial import Trial
from quant.errors import InputError, UnsupportedError
from quant.extras import require_extra
from quant.models.foreign import is_gguf
from quant.models.whole import with_towers
from quant.targets.base import Conditions, Verdict, noted_causes, read_runs_on
from quant.targets.compressed import COMPRESSED, TRANSFORMERS, stacked
from quant.targets.compressed.layout import CompressedLayout
from quant.targets.compressed.names import aliases
from quant.targets.compressed.schemes import Scheme
from quant.targets.compressed.served import has_exact_scales, scheme_of
from quant.targets.container import HERE, Container, Plan, Shipment, code_block, escaped
from quant.targets.foreign import ForeignCheckpoint
from quant.targets.plain.container import loading_code, plain_copy
from quant.targets.predictions import Predictions

_HOLDS = "That format holds linear layers of plain integers, FP8 or FP4"
_RUNTIMES = {runtime.name: runtime for runtime in COMPRESSED.runtimes}
_FP4 = {
    "nvfp4": {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    "mxfp4": {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
}


class Compressed(Container):
    note = "The weights are stored as codes and scales. Speed depends on the runtime."
    in_export_dtype = True

    def plan(self, shipment: Shipment) -> Plan | None:
        """Weights of a kind that no runtime knows need no note."""
        weights, dtype = shipment.weights.values(), shipment.export_dtype
        if not all(map(scheme_of, weights)):
            return None
        try:
            layout = CompressedLayout.of(shipment.model, dtype, shipment.held_dtype)
        except UnsupportedError as cause:
            return Plan(0, Verdict({}, (f"It has no compressed-tensors export for vLLM, because {cause}.",)))
        if not (verdict := Verdict.of(COMPRESSED.runtimes, layout.model)).loads:
            return Plan(0, verdict)
        if not all(has_exact_scales(stored, dtype) for stored in weights):
            remedy = "served_scales" in method_info(shipment.config.method).settings
            advice = "; `served_scales: true` scores them so" if remedy else ""
            note = f"Its compressed-tensors export rounds the scales to {layout.model.dtype}{advice}."
            verdict = verdict._replace(notes=(*verdict.notes, note))
        return Plan(layout.file_bytes(), verdict)

    def check(self, config: MethodConfig, row: Mapping[str, Any]) -> None:
        if row.get("runs_on") is not None and not read_runs_on(row["runs_on"]).keys() & _RUNTIMES:
            causes = " ".join(noted_causes(row.get("notes"), *_RUNTIMES))
            raise _refusal(causes or f"{_HOLDS}, but {config.label} does not store its weights so.")

    def write(self, model: Any, folder: Path, trial: Trial | None) -> None:
        layout, _ = _judged(model)
        plain = plain_copy(model, {})
        plain.config.quantization_config = _config(layout, model)
        plain.save_pretrained(folder, state_dict=layout.state(), save_original_format=False)

    def usage(self, model: Any, folder: Path) -> list[str]:
        _, verdict = _judged(model := with_towers(model))
        found = [" ".join([f"It runs on {' and '.join(verdict.runs_on)}.", *map(escaped, verdict.notes)])]
        for name, conditions in verdict.loads.items():
            if name == TRANSFORMERS.name:
                # The library unpacks on the whole model's first pass, and `generate` runs an encoder before that.
                code = loading_code(model, conditions.dtype, unpacked=model.config.is_encoder_decoder)
                found += ["transformers needs the `compressed-tensors` package.", code]
            else:
                found.append(code_block("sh", shlex.join(_RUNTIMES[name].serve(HERE, conditions))))
        return found

    def open(self, paths: list[Path], model: Any) -> Callable[[torch.dtype], ForeignCheckpoint] | None:
        if is_gguf(paths):
            return None
        require_extra("compressed-tensors", f"reading {paths[0].parent}")
        from quant.targets.compressed.reader import check_config, read_compressed

        check_config(paths[0].parent, model)
        return partial(read_compressed, paths, model)

    def run_dtype(self, dtype: str, loads: Mapping[str, Conditions]) -> str | None:
        conditions = loads.get(TRANSFORMERS.name) if loads else Conditions()
        return None if conditions is None else conditions.dtype or dtype

    def run(self, path: Path, expected: Predictions, trust: bool) -> tuple[list[int], np.ndarray]:
        try:
            if expected.dtype:
                require_extra("compressed-tensors", "that")
        except InputError as error:
            raise UnsupportedError(str(error)) from None
        return super().run(path, expected, trust)


def _refusal(cause: str) -> InputError:
    """The error for a model whose export nothing would load. `cause` is whole sentences."""
    return InputError(
        f"no runtime would load this model as compressed-tensors. {cause} The packed format holds it"
    )


def _judged(model: Any) -> tuple[CompressedLayout, Verdict]:
    """A model's layout and the runtimes that load it, of which there must be one."""
    try:
        layout = CompressedLayout.of(model, model.dtype)
    except UnsupportedError as cause:
        raise _refusal(f"{_HOLDS}, but {cause}.") from None
    if not (verdict := Verdict.of(COMPRESSED.runtimes, layout.model)).loads:
        raise _refusal(" ".join(verdict.notes))
    return layout, verdict


def _config(layout: CompressedLayout, model: Any) -> dict[str, Any]:
    """The commonest scheme is that of every `Linear`. The others, the head and the experts name their layers."""
    members: dict[Any, list[str]] = defaultdict(list)
    named: list[str] = []
    for layer, path, *_ in layout.pieces:
        if layer.expert:
            members[layer.scheme].append(stacked.pattern(layer.name))
            named.append(members[layer.scheme][-1])
            continue
        names = [layer.name, path]
        members[layer.scheme] += names
        named += names if model.get_submodule(path) is model.get_output_embeddings() else []
    commonest = max(members, key=lambda scheme: len(members[scheme]))
    members[commonest] = ["Linear", *sorted(set(named) & set(members[commonest]))]
    containers = {scheme.container for scheme in members}
    return {
        "quant_method": "compressed-tensors",
        "format": containers.pop() if len(containers) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {
            f"group_{number}": {"targets": aliases(model, names), **_group(scheme)}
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
