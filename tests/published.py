"""Changes a saved tiny model into what its makers would have published."""

import json

import torch
from safetensors.torch import load_file, save_file

FILE = "model.safetensors"


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def edit_tensors(folder, change):
    """`change` gets a name and a tensor, and returns what takes their place, or None to keep them."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / FILE).items()}
    changed = (change(name, tensor) or {name: tensor} for name, tensor in tensors.items())
    found = {name: tensor.contiguous() for each in changed for name, tensor in each.items()}
    save_file(found, folder / FILE, {"format": "pt"})


def to_fp8(folder, block=(16, 16), **scheme):
    """Quantizes the projections of the blocks, with a plain loop. Returns the weights that the codes stand for."""
    restored = {}

    def quantize(name, weight):
        if not name.endswith("proj.weight") or "layers" not in name or "vis" in name:
            return None
        height, width = block or weight.shape
        scales = torch.empty(-(-weight.shape[0] // height), -(-weight.shape[1] // width))
        codes, restored[name] = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
        for i, j in torch.ones_like(scales).nonzero().tolist():
            at = slice(i * height, (i + 1) * height), slice(j * width, (j + 1) * width)
            scales[i, j] = weight[at].float().abs().max() / 448
            codes[at] = weight[at].float() / scales[i, j]
            restored[name][at] = codes[at].float() * scales[i, j]
        static = {} if block else {name.replace(".weight", ".activation_scale"): torch.tensor(0.1)}
        return {name: codes, f"{name}_scale_inv": scales if block else scales[0, 0], **static}

    edit_tensors(folder, quantize)
    activations = "dynamic" if block else "static"
    common = {"quant_method": "fp8", "weight_block_size": block, "activation_scheme": activations}
    edit_config(folder, quantization_config=common | scheme)
    return restored


def add_mtp(folder, root):
    """Adds a head for multi-token prediction that is made like the second block. Returns its tensors."""
    block, heads = f"{root}.layers.0" if root == "mtp" else root, {}

    def add(name, tensor):
        if "vis" in name or not (rest := name.partition(".layers.1.")[2]):
            return None
        own = {f"{block}.{rest}": torch.randn_like(tensor)}
        if rest == "input_layernorm.weight":
            joining = torch.randn(len(tensor), 2 * len(tensor), dtype=tensor.dtype)
            own[f"{root}.{'fc' if root == 'mtp' else 'eh_proj'}.weight"] = joining
        heads.update(own)
        return {name: tensor, **own}

    edit_tensors(folder, add)
    return heads
