"""Reads a compressed-tensors checkpoint, with that library's own decoders.

transformers' loader is left out, since it misloads quantized experts and cannot run 4-bit floats in float32.
"""

import copy
import re
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from quant.errors import InputError
from quant.models.blocks import block_configs
from quant.models.checkpoint import config_dtype, read_config
from quant.models.decompression import TABLE, decompressed, module_scheme, read_schemes
from quant.models.tensors import ACTIVATION_PARTS
from quant.targets.base import Verdict
from quant.targets.compressed import COMPRESSED, stacked
from quant.targets.compressed.activations import Activations
from quant.targets.compressed.layout import stacked_experts
from quant.targets.compressed.schemes import Scheme, ServedLayer, ServedModel
from quant.targets.foreign import Encoding, ForeignCheckpoint, another_model

_PARTS = re.compile(r"weight_(packed|scale|zero_point|shape|g_idx|global_scale)|\w+_(scale|zero_point)")
_FLOAT_NOISE = {4: 0.11, 8: 0.03}
_SETTINGS = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "head_dim"),
    *("num_attention_heads", "num_key_value_heads", "num_experts_per_tok", "hidden_act", "rms_norm_eps"),
    *("rope_parameters", "layer_types", "sliding_window", "layer_norm_eps", "layer_norm_epsilon", "norm_eps"),
    *("activation_function", "hidden_activation", "attn_logit_softcapping", "final_logit_softcapping"),
)


def check_config(folder: Path, model: Any) -> None:
    """The checkpoint is run with the model's settings, so its own must be the same."""
    import transformers

    try:
        own = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False).get_text_config()
    except (OSError, ValueError, KeyError):
        if type(model).__module__.startswith("transformers.models."):
            raise another_model(folder, "transformers does not know its architecture") from None
        own = type(model.config).from_pretrained(folder).get_text_config()
    for key, blocks in product(_SETTINGS, zip(block_configs(own), block_configs(model.config), strict=False)):
        found, wanted = (getattr(block, key, None) for block in blocks)
        if found != wanted:
            raise another_model(folder, f"its `{key}` is {found!r:.80}, and the model's is {wanted!r:.80}")


def read_compressed(files: list[Path], model: Any, dtype: torch.dtype) -> ForeignCheckpoint:
    """Decodes the whole checkpoint into host memory, in this type."""
    folder = files[0].parent
    config, modules = read_schemes(folder), _modules(files)
    tensor_bytes = sum(part.nbytes for parts in modules.values() for part in parts.values())
    cache, own_dtype = config.kv_cache_scheme, config_dtype(read_config(folder))
    activations = Activations(cache, dtype)
    dense: dict[str, Tensor] = {}
    encodings: dict[str, Encoding] = {}
    schemes: dict[str, Any] = {}
    quantized_bytes = quantized_count = 0
    layers: list[ServedLayer] = []
    stacks = stacked_experts(model)
    reordered = any("weight_g_idx" in parts for parts in modules.values())
    for name, parts in modules.items():
        own = {key: parts.pop(key) for key in list(parts) if ACTIVATION_PARTS.fullmatch(key)}
        scheme = module_scheme(config, name, "weight_scale" in parts)
        activations.add(name, scheme, own)
        if "weight_scale" in parts:
            if scheme is None or scheme.weights is None:
                raise InputError(
                    f"the checkpoint {folder} quantizes {name}, but its config.json does not say how"
                )
            stored = {key: parts.pop(key) for key in list(parts) if key == "weight" or _PARTS.fullmatch(key)}
            quantized_bytes += sum(part.nbytes for key, part in stored.items() if key != "weight_shape")
            weight = decompressed(stored, scheme, config.format)
            encodings[name], schemes[name] = _encoding(weight, stored, scheme.weights), scheme
            parts["weight"] = weight.to(dtype)
            quantized_count += weight.numel()
        if "weight" in parts and parts["weight"].ndim == 2 and not TABLE.search(name):
            rows, columns = parts["weight"].shape
            in_stack = bool(stacks) and ".experts." in name
            layers.append(ServedLayer(name, rows, columns, scheme and _served(scheme), in_stack))
        dense |= {f"{name}.{key}".lstrip("."): part for key, part in parts.items()}
    if not encodings and cache is None:
        raise InputError(f"the checkpoint {folder} holds no quantized weights")

    def verdict(original: ServedModel) -> Verdict:
        """It is judged by the same rules as our own exports."""
        if reordered:
            cause = "compressed-tensors no longer reads groups in the order of activations"
            return Verdict({}, (f"No runtime is known to load it, because {cause}.",))
        served = replace(original, dtype=own_dtype or original.dtype, layers=layers, kv_cache=bool(cache))
        return Verdict.of(COMPRESSED.runtimes, replace(served, kv_number=_number(cache)) if cache else served)

    loaded, tied = _as_the_model(folder, model, stacked.restack(dense, stacks[0]) if stacks else dense, dtype)
    groups = Counter(scheme.weights.group_size for scheme in schemes.values())
    return ForeignCheckpoint(
        loaded.__getitem__,
        {name: found for name, value in loaded.items() if (found := _encoding_of(name, value, encodings))},
        tied,
        file_bytes=sum(file.stat().st_size for file in files),
        tensor_bytes=tensor_bytes,
        quantized_bytes=quantized_bytes,
        quantized_count=quantized_count,
        verdict=verdict,
        group_size=groups.most_common(1)[0][0] if groups else None,
        around=activations.around,
        finish=activations.quantize_cache,
        notes=activations.notes(),
    )


def _modules(files: list[Path]) -> dict[str, dict[str, Tensor]]:
    """The checkpoint's tensors, by the module that holds them."""
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            tensors |= load_file(file)
        except SafetensorError as error:
            raise InputError(f"the checkpoint {file} is damaged or incomplete: {error}") from error
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in stacked.with_usual_names(tensors).items():
        module, _, part = key.rpartition(".")
        modules[module][part] = tensor
    return modules


def _served(scheme: Any) -> Scheme:
    weights, inputs = scheme.weights, scheme.input_activations
    size = weights.block_structure[1] if weights.block_structure else weights.group_size
    return Scheme(
        "int" if weights.type == "int" else _number(weights),
        weights.num_bits,
        size if size and size > 0 else None,
        weights.symmetric,
        activations=inputs and _number(inputs),
        static=inputs is not None and inputs.dynamic is not True,
    )


def _number(arguments: Any) -> str:
    if arguments.type == "int":
        return f"int{arguments.num_bits}"
    if arguments.num_bits == 4:
        return "nvfp4" if arguments.group_size == 16 else "mxfp4"
    return "fp8"


def _encoding(weight: Tensor, stored: dict[str, Tensor], arguments: Any) -> Encoding:
    if arguments.type != "int":
        return Encoding(arguments.num_bits, _FLOAT_NOISE.get(arguments.num_bits, 1.0))
    step, size = (part.float().square().mean().sqrt().item() for part in (stored["weight_scale"], weight))
    return Encoding(arguments.num_bits, step / 12**0.5 / (size or 1))


def _encoding_of(parameter: str, value: Tensor, encodings: dict[str, Encoding]) -> Encoding | None:
    """Finds a parameter's encoding, though transformers may have renamed it or fused it from experts."""
    module = parameter.removesuffix(".weight")
    if value.ndim < 2 or "bias" in parameter.rpartition(".")[2]:
        return None
    found = Activations.sources(module, encodings)
    return max((encodings[name] for name in found), key=lambda each: each.noise, default=None)


def _as_the_model(
    folder: Path, model: Any, dense: dict[str, Tensor], dtype: torch.dtype
) -> tuple[dict[str, Tensor], bool]:
    """Has transformers give the tensors the model's names and layouts. Also says whether the head is tied."""
    config = copy.deepcopy(model.config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    loaded, report = type(model).from_pretrained(
        None,
        config=config,
        state_dict=dense,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
    )
    head, table = loaded.get_output_embeddings(), loaded.get_input_embeddings()
    name = next(f"{path}.weight" for path, module in loaded.named_modules() if module is head)
    missing = set(report["missing_keys"])
    if (
        tied := name in missing
        and model.get_output_embeddings().weight is model.get_input_embeddings().weight
    ):
        head.weight = table.weight
        missing.remove(name)
    if mismatched := sorted(report["mismatched_keys"]):
        name, found, wanted = mismatched[0]
        raise another_model(folder, f"its {name} is {list(found)}, and the model's is {list(wanted)}")
    if missing:
        raise another_model(folder, f"it has no {min(missing)}")
    return {name: value.detach() for name, value in loaded.named_parameters(remove_duplicate=False)}, tied
