"""The file `quantsweep.json` says how the tensors of a packed checkpoint make up a model."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError

from quant.config import Dtype, Frozen, Kind
from quant.errors import InputError

# Raise it with any change to this file's fields or to what the tensors mean. Older versions stay readable:
# tests/quant/export/fixtures/ holds a checkpoint of each.
FORMAT_VERSION = 2
MANIFEST = "quantsweep.json"
# If it were named model.safetensors, transformers would load it, with random weights in the packed layers.
TENSORS = "packed.safetensors"


Storage = Literal[
    "packed", "fp8", "nvfp4", "mxfp4", "torchao-int4", "torchao-int8", "torchao-fp8", "torchao-nf4"
]


class DescribedWeight(Frozen):
    """One stored matrix. Its tensors are named `<its key>:<part>`."""

    storage: str | None
    """None for a plug-in's own kind of weight, which cannot be put together again."""
    rows: int = Field(gt=0)
    columns: int = Field(gt=0)
    bits: int
    group_size: int = Field(gt=0)
    function: str | None = None
    scale_dtype: Literal["bfloat16", "float16"] | None = None
    """The 16-bit type to which the scales were rounded for a server."""
    global_scale: float | None = Field(default=None, gt=0)
    activations: Literal["int8", "fp8", "nvfp4", "mxfp4"] | None = None
    """What its inputs are rounded to. A static scale for them is the part `input_scale`."""
    format: tuple[str, dict[str, Any]] | None = None
    """The class and the fields of a plug-in's format."""


class SavedWeight(DescribedWeight):
    """One that a packed checkpoint can hold. The node's cache of weights holds the others too."""

    storage: Storage
    bits: int = Field(ge=2, le=8)
    format: None = None


class SavedLayer(Frozen):
    """A module, or a fused tensor of experts, that stored weights replace."""

    kind: Literal["linear", "embedding", "experts"]
    transposed: bool = False
    weights: list[str] = Field(min_length=1)
    """The key of the layer's stored weight, or one key for each expert."""


class Manifest(Frozen):
    format_version: int
    kind: Kind
    dtype: Dtype
    """The type that the model computes in."""
    layers: dict[str, SavedLayer]
    weights: dict[str, SavedWeight]
    ties: dict[str, str]
    """Maps each unquantized tensor that is not saved to the one that it is tied to."""
    widened: Dtype | None = None
    """The unquantized tensors of a float32 model are saved in this type, which holds them exactly."""
    quantized_caches: list[str] = Field(default_factory=list)
    """The attention modules whose keys and values are rounded to FP8."""


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    if not path.exists():
        raise InputError(
            f"{folder} has no {MANIFEST}, so it is not a packed export; "
            "the hf and compressed-tensors formats load with transformers' from_pretrained"
        )
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
        version = content.get("format_version") if isinstance(content, dict) else None
        if not isinstance(version, int) or version <= FORMAT_VERSION:
            return Manifest.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path} is damaged: {'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    raise InputError(
        f"{folder} is in version {version} of the packed format, and this quantsweep reads up to "
        f"{FORMAT_VERSION}; upgrade it"
    )
