"""A Llama with random weights, a tokenizer and text for it, made without a network."""

import random
import string
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from quant.config import CalibrationConfig, DatasetConfig, EvalConfig, MethodConfig, ModelConfig
from quant.config.trial import Trial, make_trial
from quant.data import Data, TextData
from quant.models.sources import resolve_model


def _shapes(hidden: int, intermediate: int, blocks: int, heads: int, vocabulary: int) -> dict[str, int]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": blocks,
        "num_attention_heads": heads,
        "num_key_value_heads": min(heads, 8),
        "vocab_size": vocabulary,
        "max_position_embeddings": 8192,
    }


SHAPES = {
    "8B": _shapes(4096, 14336, 32, 32, 128256),
    "70B": _shapes(8192, 28672, 80, 64, 128256),
    "30B-A3B": _shapes(2048, 6144, 48, 32, 151936)
    | {"num_key_value_heads": 4, "head_dim": 128, "norm_topk_prob": True}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
    "tiny": _shapes(128, 256, 2, 2, 512),
}
# Each method's settings, and the most bare forward passes that a warm trial of it may take.
TARGETS: dict[str, tuple[dict[str, Any], float]] = {
    "woq": ({"method": "woq", "bits": 4}, 2),
    "ao_woq": ({"method": "ao_woq", "bits": 4}, 2),
    "comb": ({"method": "comb", "function": "asinh", "bits": 4}, 3),
    "gptq": ({"method": "gptq", "bits": 4, "group_size": 128}, 10),
    "gguf": ({"method": "gguf", "type": "Q4_K_M"}, 15),
    "gguf-iq2": ({"method": "gguf", "type": "IQ2_M"}, 20),
    "awq": ({"method": "awq", "bits": 4, "group_size": 128}, 3),
    "w8a8": ({"method": "woq", "bits": 8, "activations": "int8", "smoothquant": 0.5}, 3),
    "fp8-static-kv": (
        {"method": "fp8", "activations": "fp8", "static_activations": True, "kv_cache": "fp8"},
        3,
    ),
    "nvfp4-w4a4": ({"method": "nvfp4", "activations": "fp4"}, 3),
    "mxfp4-w4a4": ({"method": "mxfp4", "activations": "fp4"}, 3),
    "fp8-gptq": ({"method": "fp8", "activations": "fp8", "rounding": "gptq", "smoothquant": 0.5}, 10),
    "nvfp4-gptq": ({"method": "nvfp4", "activations": "fp4", "weighted": True, "rounding": "gptq"}, 10),
}


def build(shapes: dict[str, int], device: str) -> Any:
    """The model in bfloat16. With experts it is a Qwen3."""
    torch.manual_seed(0)
    config = transformers.Qwen3MoeConfig if "num_experts" in shapes else transformers.LlamaConfig
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(
            config(**shapes), dtype=torch.bfloat16, experts_implementation="eager"
        )
    return model.eval().requires_grad_(False)


class RandomLlama:
    """Trials on the model whose weights and config.json are in `folder`, to which a tokenizer is added."""

    def __init__(self, folder: Path, tokens: int, window: int, device: Any) -> None:
        entries = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "00"]
        tokenizer = Tokenizer(models.BPE({entry: n for n, entry in enumerate(entries)}, [("0", "0")]))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(
            folder
        )
        draw = random.Random(0)  # each letter and each space is one token
        self.data, self.calibration = (
            TextData("".join(draw.choices(string.ascii_letters + " " * 9, k=n)))
            for n in (tokens, 16 * window)
        )
        self.model = resolve_model(ModelConfig(name="random", path=str(folder), dtype="bfloat16"))
        self.window, self.device = window, device
        self.windows = torch.tensor(tokenizer.encode(self.data.text).ids[: tokens // window * window]).view(
            -1, window
        )

    def trial(self, settings: dict[str, Any], max_tokens: int | None = None) -> tuple[Trial, Data, Data]:
        """The arguments of `Session.run`."""
        trial = make_trial(
            self.model,
            DatasetConfig(name="random", path="random"),
            self.data.fingerprint,
            MethodConfig(**settings),
            device=self.device,
            eval=EvalConfig(window=self.window, max_tokens=max_tokens),
            calibration=CalibrationConfig(),
            calibration_fingerprint=self.calibration.fingerprint,
        )
        return trial, self.data, self.calibration


@torch.inference_mode()
def bare_pass(model: Any, windows: torch.Tensor) -> None:
    """transformers' own forward pass, logits included, at a batch that keeps a GPU busy."""
    for batch in windows.split(4):
        model(batch, use_cache=False)
