"""Predicts with vLLM's own Python on a CPU. It runs in vLLM's environment, and imports nothing of the project.

Each line of input is a JSON request with a `folder`, `tokens`, and the file `out` for the logits. Each line of output
is a JSON answer, which is empty or has an `error`.

vLLM reads the settings, chooses the schemes, names, fuses and loads the weights, and runs its model code and its
routers. There is no engine, and torch stands in for every GPU kernel, working on the tensors that vLLM loaded.
"""

import contextlib
import functools
import importlib
import json
import os
import sys
import tempfile
import traceback
import types

import torch
from torch.nn import functional as F

# torchvision's wheel is built for CUDA, and registers these two operators of its own as it is imported.
for operator in ("nms", "qnms"):
    torch.library.define(f"torchvision::{operator}", "(Tensor boxes, Tensor scores, float limit) -> Tensor")

LAYERS = "vllm.model_executor.layers"
COMPRESSED = f"{LAYERS}.quantization.compressed_tensors"
CAPABILITY = 90
FP4_LEVELS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def module(name):
    return importlib.import_module(name)


def nothing(*args, **kwargs):
    return None


# Numbers


def bit_fields(words, bits):
    """The unsigned numbers in each row of int32s, from the low bits up."""
    stream = (words[..., None] >> torch.arange(32) & 1).flatten(1)
    return (stream[:, : stream.shape[1] // bits * bits].unflatten(1, (-1, bits)) << torch.arange(bits)).sum(
        -1
    )


def restored(part, arguments, columns):
    """One matrix in float32. `part` gives a tensor by the end of its name, and `arguments` are the config's."""
    codes, scale = part("_packed") if part("_packed") is not None else part(""), part("_scale").float()
    scale = scale.reshape(len(codes), -1)
    spread = functools.partial(torch.repeat_interleave, repeats=columns // scale.shape[1], dim=1)
    if codes.dtype == torch.int32:
        bits, zeros = arguments.num_bits, part("_zero_point")
        middle = 1 << bits - 1 if zeros is None else spread(bit_fields(zeros.T, bits).T[: len(codes)])
        codes = bit_fields(codes, bits)[:, :columns] - middle
    elif codes.dtype == torch.uint8:
        fields = bit_fields(codes.contiguous().view(torch.int32), 4)
        codes = FP4_LEVELS[fields & 7] * (1 - 2 * (fields >> 3))
        scale = torch.exp2(scale - 127) if arguments.group_size == 32 else scale
    return codes.float() * spread(scale)


def to_fp8(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def rounded_inputs(x, arguments, scale):
    """`scale` is a static one, or NVFP4's global one as a checkpoint holds it."""
    if arguments is None:
        return x
    if arguments.num_bits == 4 and arguments.group_size == 16:
        emulation = module(f"{LAYERS}.quantization.utils.nvfp4_emulation_utils")
        codes, scales = emulation.ref_nvfp4_quant(x, scale.max().float(), 16)
        return codes * scales.repeat_interleave(16, dim=1) / scale.max()
    if arguments.num_bits == 4:
        from compressed_tensors.quantization.lifecycle.forward import fake_quantize
        from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

        return fake_quantize(x[None], *compute_dynamic_scales_and_zp(x[None], arguments, None), arguments)[0]
    largest = 127 if arguments.type == "int" else 448
    step = x.abs().amax(1, keepdim=True).clamp_min(1e-20) / largest if arguments.dynamic else scale.max()
    return ((x / step).round().clamp(-128, 127) if arguments.type == "int" else to_fp8(x / step)) * step


# Kernels


class LinearKernel:
    """It is made by a scheme, and gets a layer once the scheme has done its own part of the loading."""

    def __init__(self, config=None, **names):
        self.config, self.names = config or types.SimpleNamespace(), names

    def input_quant_key(self):
        return None

    def process_weights_after_loading(self, layer):
        scheme = layer.quant_config.get_scheme_dict(layer, layer.prefix)
        tensors = {name.removeprefix("weight"): one.data for name, one in layer.named_parameters()}
        if "" in tensors and tensors[""].dtype == torch.float8_e4m3fn:
            tensors[""] = tensors[""].T
        columns = getattr(layer, "input_size", None) or layer.embedding_dim
        self.matrix = restored(tensors.get, scheme["weights"], columns) * tensors.get("_global_scale", 1)
        self.inputs = scheme["input_activations"]
        self.scale = tensors.get("input_global_scale_inv", tensors.get("input_scale"))
        if hasattr(layer, "_humming_input_quant_config"):
            self.ask_humming(layer)

    def ask_humming(self, layer):
        """Only Humming rounds the inputs of packed integers. Its loading is run up to where it needs a GPU."""
        kind = module("vllm.model_executor.kernels.linear.mixed_precision.humming").HummingLinearKernel
        schemas = module("vllm.utils.humming")
        schemas.BaseWeightSchema.convert_humming = schemas.BaseInputSchema.convert_humming = (
            lambda schema, param_dtype, **_: (schema.to_humming_schema(param_dtype), {})
        )
        kernel = object.__new__(kind)
        kernel.config, kernel.w_q_name = self.config, "weight_packed"
        kernel.w_s_name, kernel.w_zp_name = "weight_scale", "weight_zero_point"
        with contextlib.suppress(NeedsGpuError):
            kernel.process_weights_after_loading(layer)

    def apply_weights(self, layer, x, bias=None):
        inputs = rounded_inputs(x.flatten(0, -2), self.inputs, self.scale).view(x.shape)
        return F.linear(inputs, self.matrix, bias)


class NeedsGpuError(Exception):
    pass


def needs_gpu(*args, **kwargs):
    raise NeedsGpuError


def expert_product(layer, name, expert, x):
    def part(suffix):
        found = getattr(layer, f"{name}_weight{suffix}", None)
        return None if found is None else found[expert]

    matrix, bias = part(""), getattr(layer, f"{name}_bias", None)
    if part("_scale") is not None:
        scheme = layer.quant_config.get_scheme_dict(
            layer, f"{layer.layer_name}.0.{layer.ckpt_down_proj_name}"
        )
        matrix = restored(part, scheme["weights"], x.shape[1])
        if (outer := part("_global_scale")) is not None:
            matrix = matrix / outer.flatten()[0]
        x = rounded_inputs(x, scheme["input_activations"], getattr(layer, f"{name}_input_global_scale", None))
    return F.linear(x, matrix, None if bias is None else bias[expert])


def experts(layer, x, topk_weights, topk_ids, **_):
    total, activation = torch.zeros_like(x), layer.activation.value
    for expert in topk_ids.unique().tolist():
        tokens, ranks = (topk_ids == expert).nonzero().T
        share = topk_weights[tokens, ranks, None]
        before, after = (share, 1) if layer.apply_router_weight_on_input else (1, share)
        both = expert_product(layer, "w13", expert, x[tokens] * before)
        if activation == "swigluoai":
            gate, up = both[:, 0::2].clamp_max(7), both[:, 1::2].clamp(-7, 7)
            hidden = gate * torch.sigmoid(1.702 * gate) * (up + 1)
        else:
            gate, up = both.chunk(2, dim=1)
            hidden = {"silu": F.silu(gate), "gelu_tanh": F.gelu(gate, approximate="tanh")}[activation] * up
        total[tokens] += expert_product(layer, "w2", expert, hidden) * after
    return total


def attend(q, k, v, scale, window=None, chunk=None, cap=None, sinks=None):
    """All three are [tokens, heads, size]."""
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
    scores, places = torch.einsum("qhd,khd->hqk", q, k) * scale, torch.arange(len(q))
    scores = torch.tanh(scores / cap) * cap if cap else scores
    back = places[:, None] - places
    hidden = (back < 0) | (back >= (window or len(q))) | (back > places[:, None] % (chunk or len(q)))
    scores = scores.masked_fill(hidden, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, 1).expand(-1, len(q), 1)], dim=-1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(q)], v).flatten(1)


def attention(layer, query, key, value, *_, **__):
    """A layer reads an FP8 cache with its own scales, even if another layer wrote it."""
    scales, fp8 = (layer._k_scale, layer._v_scale), layer.kv_cache_dtype.startswith("fp8")
    if owner := layer.kv_sharing_target_layer_name:
        cached = layer_named(owner).cached
    else:
        cached = [each.reshape(len(each), layer.num_kv_heads, -1) for each in (key, value)]
        cached = layer.cached = (
            [to_fp8(c / s) for c, s in zip(cached, scales, strict=True)] if fp8 else cached
        )
    key, value = [c * s for c, s in zip(cached, scales, strict=True)] if fp8 else cached
    impl, chunk = layer.impl, getattr(layer, "attention_chunk_size", None)
    query = query.reshape(len(query), layer.num_heads, -1)
    return attend(
        query, key, value, impl.scale, layer.sliding_window, chunk, impl.logits_soft_cap, impl.sinks
    )


def latent_attention(layer, query, latent, rotated, **_):
    both = layer.kv_b_proj(latent)[0].view(len(query), layer.num_heads, -1)
    key, value = both.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=-1)
    return attend(query, torch.cat([key, rotated.expand(-1, layer.num_heads, -1)], -1), value, layer.scale)


def layer_named(name):
    return (
        module("vllm.forward_context").get_forward_context().no_compile_layers[getattr(name, "value", name)]
    )


def convolved(convolution, x):
    weight = convolution.weight.view(x.shape[1], 1, -1)
    return F.conv1d(F.pad(x.T, (weight.shape[2] - 1, 0)), weight, convolution.bias, groups=x.shape[1]).T


def per_head(x, size, heads):
    x = x.unflatten(1, (-1, size))
    return x.repeat_interleave(heads // x.shape[1], dim=1)


def delta_rule(qkv, b, a, out, name):
    layer = layer_named(name)
    q, k, v = F.silu(convolved(layer.conv1d, qkv)).split([layer.key_dim, layer.key_dim, layer.value_dim], 1)
    q, k = (per_head(each, layer.head_k_dim, layer.num_v_heads) for each in (q, k))
    q, k = (each * (each.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for each in (q, k))
    decay = torch.exp(-layer.A_log.exp() * F.softplus(a + layer.dt_bias))
    state = torch.zeros(layer.num_v_heads, layer.head_k_dim, layer.head_v_dim)
    for t, value in enumerate(v.view(out.shape)):
        state = state * decay[t, :, None, None]
        change = (value - torch.einsum("hk,hkv->hv", k[t], state)) * b[t, :, None].sigmoid()
        state = state + k[t, :, :, None] * change[:, None]
        out[t] = torch.einsum("hk,hkv->hv", q[t], state) / layer.head_k_dim**0.5


def state_space(projected, out, name):
    layer = layer_named(name)
    _, xbc, step = projected.split([layer.intermediate_size, layer.conv_dim, layer.num_heads], dim=1)
    x, b, c = layer.split_hidden_states_B_C_fn(F.silu(convolved(layer.conv1d, xbc)))
    b, c = (per_head(each, layer.ssm_state_size, layer.num_heads) for each in (b, c))
    step, state = F.softplus(step + layer.dt_bias)[..., None], 0
    for t, now in enumerate(x.unflatten(1, (layer.num_heads, -1))):
        state = (
            state * (step[t] * layer.A[:, None]).exp()[..., None] + (step[t] * now)[..., None] * b[t, :, None]
        )
        out[t] = (torch.einsum("hds,hs->hd", state, c[t]) + layer.D[:, None] * now).flatten()


def short_convolution(layer, x, out):
    b, c, x = layer.in_proj(x)[0].chunk(3, dim=1)
    out[:] = layer.out_proj(c * convolved(layer.conv, b * x))[0]


# Putting them in place


def replace_kernels():
    for name in ("wNa16", "wNa8", "w4a8_fp8"):
        schemes = module(f"{COMPRESSED}.schemes.compressed_tensors_{name}")
        schemes.choose_mp_linear_kernel = lambda *args, **kwargs: LinearKernel
    for name, kind in dict(
        w8a8_int8="int8", w8a8_fp8="fp8", w8a16_fp8="wfp8_a16", w4a4_nvfp4="nvfp4", w4a4_mxfp4="mxfp4"
    ).items():
        schemes = module(f"{COMPRESSED}.schemes.compressed_tensors_{name}")
        setattr(schemes, f"init_{kind}_linear_kernel", lambda *args, **kwargs: LinearKernel())
    module(f"{LAYERS}.quantization.utils.humming.linear").check_and_fallback_input_schema = needs_gpu
    module(f"{LAYERS}.utils").dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(
        layer, "cpu_linear", F.linear
    )

    kinds = ("wna16", "w8a8_fp8", "w8a8_int8", "w4a8_fp8", "w4a4_nvfp4", "w4a4_mxfp4")
    homes = [f"{COMPRESSED}.compressed_tensors_moe.compressed_tensors_moe_{kind}" for kind in kinds]
    for home in map(module, [*homes, f"{LAYERS}.fused_moe.unquantized_fused_moe_method"]):
        for name, value in dict(vars(home)).items():
            if name.startswith("select_") and name.endswith("_backend"):
                setattr(home, name, lambda *args, **kwargs: (None, None))
            elif name.endswith("MoEMethod") and value.__module__ == home.__name__:
                value.process_weights_after_loading, value.is_monolithic = nothing, False
    integers = module(homes[0])  # only Marlin takes experts in whole rows, and it checks their widths
    integers.select_wna16_moe_backend = lambda quant_config, **_: (
        integers.WNA16MoEBackend.MARLIN if quant_config.strategy == "channel" else None,
        None,
    )
    routed = module(f"{LAYERS}.fused_moe.routed_experts").RoutedExperts
    routed.forward_modular, routed._ensure_moe_quant_config_init = experts, nothing

    module(f"{LAYERS}.attention").Attention.forward = attention
    latent = module(f"{LAYERS}.attention").MLAAttention
    latent.forward, latent.process_weights_after_loading = latent_attention, nothing
    module(f"{LAYERS}.mamba.mamba_mixer2")
    module(f"{LAYERS}.mamba.ops.cpu.gdn_attention").register_cpu_gdn_attention_ops()
    torch.ops.vllm.mamba_mixer2, torch.ops.vllm.cpu_gdn_attention_core = state_space, delta_rule
    module(f"{LAYERS}.mamba.short_conv").ShortConv.forward = short_convolution


def replace_platform():
    """The CPU's platform takes a Hopper's schemes, and asks for none of the CPU's compiled code."""
    platform = type(module("vllm.platforms").current_platform)
    communicators = "vllm.distributed.device_communicators.base_device_communicator"
    platform.get_device_communicator_cls = lambda *args: f"{communicators}.DeviceCommunicatorBase"
    platform.check_and_update_config = torch.accelerator.empty_cache = nothing
    module("vllm.v1.attention.backends.cpu_attn").CPUAttentionBackend.supports_kv_cache_dtype = lambda *_: (
        True
    )
    module("vllm.model_executor.models.registry")._run_in_subprocess = lambda function: function()
    module(f"{COMPRESSED}.compressed_tensors").CompressedTensorsConfig._check_scheme_supported = staticmethod(
        lambda capability, error=True, match_exact=False: capability == CAPABILITY or not match_exact
    )


@torch.no_grad()
def predict(folder, tokens, scratch):
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.model_loader import get_model

    config = EngineArgs(
        model=folder,
        dtype="float32",
        max_model_len=len(tokens),
        enforce_eager=True,
        compilation_config={"custom_ops": ["none"]},
    ).create_engine_config()
    with set_current_vllm_config(config):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(1, 0, f"file://{scratch}/group", 0, "gloo")
        distributed.destroy_model_parallel()
        distributed.initialize_model_parallel()
        model, ids = get_model(vllm_config=config), torch.tensor(tokens)
        with set_forward_context(None, config):
            embedded = model.embed_input_ids(ids) if config.model_config.is_multimodal_model else None
            inputs = dict(intermediate_tensors=None, inputs_embeds=embedded)
            if type(model).__name__ == "Gemma3nForCausalLM":  # the image-and-text model around it does this
                tables = model.model.get_per_layer_input_embeddings(ids)
                inputs["per_layer_inputs"] = tables.view(len(ids), model.config.num_hidden_layers, -1)
            hidden = model(ids, torch.arange(len(ids)), **inputs)
            return model.compute_logits(hidden)


def poison_empty_tensors():
    """A parameter that the checkpoint does not fill then spoils the predictions."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = True


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # vLLM logs to the standard output
    replace_platform()
    replace_kernels()
    poison_empty_tensors()
    with tempfile.TemporaryDirectory() as scratch:
        for request in map(json.loads, sys.stdin):
            try:
                torch.save(predict(request["folder"], request["tokens"], scratch), request["out"])
                print("{}", file=answers)
            except Exception:  # noqa: BLE001
                print(json.dumps({"error": traceback.format_exc()}), file=answers)


if __name__ == "__main__":
    main()
