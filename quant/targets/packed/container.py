"""The packed format: each stored weight's tensors as they are held, in safetensors.

`packed.safetensors` has the unquantized tensors under their own names, in 16 bits if that holds them all exactly,
and each stored matrix as `<layer>:<part>`. A `woq` or `comb` matrix has these parts:

    codes         uint8 [rows, ⌈columns / 8⌉ · bits], one little-endian bit stream for each row
    scale         int16 [rows, groups], the bits of a float32 shifted right by 14. That float times 2⁶³ is the scale
    zero          uint8 [rows, groups], or else 2^(bits − 1). A weight is scale · (code − zero)
    form          for `comb`, float16 as int16 [rows, groups, 3]: the offset, lo and hi of `quant.formats.curved`
    column_scale  int16 [columns], optional and coded like `scale`. It multiplies its column

`nvfp4`, `mxfp4` and the served form of `fp8` have `codes` and `scale`, which hold the numbers' own bits. A static
scale for a layer's inputs is `input_scale`, and those of the KV cache are each attention's `k_scale` and `v_scale`.
torchao's matrices keep their own tensors, except that 4-bit codes are saved as `codes` and laid out on loading.
"""

from pathlib import Path
from typing import Any, get_args

import torch
from safetensors.torch import save_file
from transformers.dynamic_module_utils import custom_object_save

from quant.config.trial import Trial
from quant.errors import InputError
from quant.formats.activations import unwrapped
from quant.models.kv_cache import quantized_caches
from quant.models.modules import QuantizedEmbedding, QuantizedExperts, QuantizedLinear, quantized_modules
from quant.targets.container import HERE, Container, Plan, Shipment, code_block
from quant.targets.packed.layout import PackedLayout
from quant.targets.packed.manifest import FORMAT_VERSION, MANIFEST, TENSORS, Manifest, Storage
from quant.targets.packed.reader import load_quantized
from quant.targets.packed.weights import describe_weight, parts_of

_KINDS = {QuantizedLinear: "linear", QuantizedEmbedding: "embedding", QuantizedExperts: "experts"}


class Packed(Container):
    note = "The weights are stored as packed codes, and stay packed in memory."
    needed = (*Container.needed, MANIFEST)
    runner = "load_quantized"

    def plan(self, shipment: Shipment) -> Plan:
        return Plan(PackedLayout.of(shipment.model).file_bytes(shipment.compute_dtype, shipment.held_dtype))

    def write(self, model: Any, folder: Path, trial: Trial | None) -> None:
        layout, weights = PackedLayout.of(model), {}
        narrow = layout.narrow_dtype() if model.dtype == torch.float32 else None
        tensors = {
            name: tensor.to(narrow) if narrow and tensor.is_floating_point() else tensor
            for name, tensor in layout.tensors.items()
        }
        for key, weight in layout.weights.items():
            described = describe_weight(weight)
            if described.storage not in get_args(Storage):
                raise InputError(
                    f"{key} is stored as a {type(unwrapped(weight)).__name__}, which the packed format cannot hold; "
                    "the hf format takes any method"
                )
            weights[key] = described.model_dump(exclude={"format"})
            tensors |= {f"{key}:{name}": part for name, part in parts_of(weight).items()}
        manifest = Manifest.model_validate(
            {
                "format_version": FORMAT_VERSION,
                "kind": "speech" if model.config.is_encoder_decoder else "text",
                "dtype": str(model.dtype).removeprefix("torch."),
                "layers": {
                    path: {
                        "kind": _KINDS[type(layer)],
                        "transposed": layer.transposed,
                        "weights": layout.keys[path],
                    }
                    for path, layer in quantized_modules(model).items()
                },
                "weights": weights,
                "ties": layout.ties,
                "widened": narrow and str(narrow).removeprefix("torch."),
                "quantized_caches": list(quantized_caches(model)),
            }
        )
        save_file({name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, folder / TENSORS)
        (folder / MANIFEST).write_text(manifest.model_dump_json(exclude_defaults=True), encoding="utf-8")
        if model._auto_class is not None:  # it came with code of its own
            custom_object_save(model, folder, config=model.config)
        model.config.save_pretrained(folder)

    def usage(self, model: Any, folder: Path) -> list[str]:
        loading = f'model = load_quantized("{HERE}")'
        return [code_block("python", "from quantsweep import load_quantized", "", loading)]

    def weight_files(self, folder: Path) -> list[Path]:
        return sorted(folder.glob("*.safetensors"))

    def loaded_bytes(self, dtype: torch.dtype) -> int:
        return 1

    def load(self, folder: Path, dtype: torch.dtype, trust: bool) -> Any:
        return load_quantized(folder, trust_remote_code=trust)
