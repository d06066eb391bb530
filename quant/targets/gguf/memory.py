"""The memory that llama-server takes beside a file's tensors, worked out from the file's keys and shapes."""

import re
from collections import defaultdict
from typing import Any, NamedTuple

from quant.errors import InputError
from quant.targets.gguf import CACHE_TYPES
from quant.targets.gguf.description import GgufModel, description_of
from quant.targets.gguf.tensors import block_of, data_bytes
from quant.targets.memory import Memory

_CELLS = 256  # a cache holds a multiple of this many tokens
_MICRO_BATCHES = (512, 256, 128, 64)  # the first is llama.cpp's default
_BUFFERS_SHARE = 0.08  # of a limit; beyond it, a smaller micro-batch leaves more for the weights
_WINDOW_PERIODS = {"gpt-oss": 2}  # llama.cpp knows these without a key


class _Block(NamedTuple):
    """The sizes of one block, in numbers."""

    kv_heads: int
    """It is 0 if the block keeps no keys and values."""
    key_size: int
    value_size: int
    window: int
    """The tokens that it looks back over, or 0 for all."""
    state: int
    """That of a recurrent block, whatever the context."""
    scratch: int
    """The most that computing it holds at once for each token."""


def foresee(model: Any, context: int, limit: int | None) -> Memory:
    return memory_of(description_of(model), context, limit)


def memory_of(description: GgufModel, context: int, limit: int | None = None) -> Memory:
    """It errs on the high side. Flash attention and a single slot make the figures follow from the shapes."""
    blocks, cells = _blocks(description), _padded(context)
    if not any(block.kv_heads or block.state for block in blocks):
        raise InputError(
            f"the memory that llama.cpp takes for {description.layout.architecture} is not known"
        )
    for batch in _MICRO_BATCHES:
        held = [min(cells, _padded(block.window + batch)) if block.window else cells for block in blocks]
        buffers = _buffers(description, blocks, sum(set(held) | {cells}), batch)
        if limit is None or buffers <= _BUFFERS_SHARE * limit:
            break
    caches = {
        name: sum(
            4 * block.state
            + data_bytes((tokens, block.kv_heads, block.key_size + block.value_size), type_name)
            for block, tokens in zip(blocks, held, strict=True)
        )
        for name, type_name in ({"none": "F16"} | {k: k.upper() for k in cache_types(description)}).items()
    }
    # By default the server also keeps up to 8 GiB of old prompts, and 32 copies of what it cannot rewind.
    options = [f"--ctx-size {context}", "--parallel 1", "--flash-attn on", "--cache-ram 0"]
    options += ["--ctx-checkpoints 0"] * any(block.window or block.state for block in blocks)
    options += [f"--ubatch-size {batch}"] * (batch != _MICRO_BATCHES[0])
    return Memory(context, caches, buffers, tuple(options))


def cache_types(description: GgufModel) -> tuple[str, ...]:
    """The quantized types that the model's cache can have. Their blocks of 32 must divide each head."""
    sizes = [size for block in _blocks(description) if block.kv_heads for size in block[1:3]]
    return CACHE_TYPES if sizes and all(size and size % 32 == 0 for size in sizes) else ()


def _shapes(description: GgufModel) -> dict[str, tuple[int, ...]]:
    carried = {each.name: each.shape for each in description.carried}
    return {each.name: each.shape for each in description.tensors} | carried


def _padded(tokens: int) -> int:
    return -(-tokens // _CELLS) * _CELLS


def _buffers(description: GgufModel, blocks: list[_Block], masked: int, batch: int) -> int:
    """The compute buffer and the output of one token. A mask is made in float32, and then copied to float16.

    A micro-batch's logits come last. They go below the final hidden states if there is room, and else above them.
    """
    vocabulary, width = _shapes(description)["token_embd.weight"]
    scratch, logits = 4 * max(block.scratch for block in blocks), 4 * vocabulary
    working, gaps = scratch + 6 * masked, 8 * width
    return batch * max(working + gaps, min(working, logits + gaps) + logits) + logits


def _blocks(description: GgufModel) -> list[_Block]:
    architecture = description.layout.architecture
    shapes: dict[int | None, dict[str, tuple[int, ...]]] = defaultdict(dict)
    for name, shape in _shapes(description).items():
        if name.endswith(".weight"):
            shapes[block_of(name)][name.split(".")[-2]] = shape

    def entry(key: str) -> Any:
        return found.value if (found := description.metadata.get(f"{architecture}.{key}")) else 0

    count, width = entry("block_count") - entry("nextn_predict_layers"), entry("embedding_length")
    pattern = entry("attention.sliding_window_pattern") or _WINDOW_PERIODS.get(architecture, 1)
    slides = pattern if isinstance(pattern, list) else [(n + 1) % pattern for n in range(count)]

    def block(number: int) -> _Block:
        def size(key: str) -> int:
            return found[number] if isinstance(found := entry(key), list) else found

        def head(kind: str) -> int:
            own = size(f"attention.{kind}_length_swa") if window else 0
            return own or size(f"attention.{kind}_length") or width // max(1, heads)

        roles, heads = shapes[number], size("attention.head_count")
        window = size("attention.sliding_window") if slides[number] else 0
        keeps = "attn_output" in roles and number < count - size("attention.shared_kv_layers")
        kv_heads = (size("attention.head_count_kv") or heads) * keeps
        value_size = 0 if size("attention.key_length_mla") else head("value")  # a latent cache has only keys
        state, mixing = 0, heads * 2 * (head("key") + head("value"))
        if convolution := roles.get("ssm_conv1d") or roles.get("conv"):
            channels, taps = convolution[-2:]
            state = channels * (taps - 1) + size("ssm.state_size") * size("ssm.inner_size")
            mixing = max(mixing, 8 * channels)
        dense = sum(
            shape[-1 if "down" in role else 0]
            for role, shape in roles.items()
            if re.fullmatch("ffn_(gate|up|down)(_shexp)?", role)
        )
        routed = size("expert_used_count") * (3 * roles.get("ffn_down_exps", (0,))[-1] + 2 * width)
        inputs = 3 * count * size("embedding_length_per_layer_input")
        scratch = max(mixing, dense, routed) + 3 * width + inputs
        return _Block(kv_heads, head("key"), value_size, window, state, scratch)

    return list(map(block, range(count)))
