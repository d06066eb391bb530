"""The type that a model computes in on GPUs that have no bfloat16 of their own."""

import re
from collections.abc import Collection

from quant.config.model import ResolvedModel
from quant.models.checkpoint import read_config
from quant.models.sources import fetch_model

# No more cards are made without it, so their names will do. Old drivers cannot be asked for the compute capability.
_BEFORE_AMPERE = re.compile(
    r"\b(T4G?|T[456]00|T[12]000|V100S?|G[PV]100|P\d{1,4}|GTX|RTX 20[678]0|Quadro RTX|TITAN)\b", re.IGNORECASE
)
# Others, such as Gemma, GLM and Qwen2, have activations past float16's largest value, or are not known not to.
_WITHIN_FLOAT16 = {
    "llama",
    "mistral",
    "mixtral",
    "qwen3",
    "phi",
    "phi3",
    "gpt2",
    "gpt_neox",
    "opt",
    "whisper",
}


def lacks_bfloat16(gpu_name: str) -> bool:
    """Whether a GPU, as nvidia-smi names it, is older than compute capability 8.0."""
    return bool(_BEFORE_AMPERE.search(gpu_name))


def for_gpus(model: ResolvedModel, gpu_names: Collection[str]) -> ResolvedModel:
    """The model with `dtype: float16` if it names none, none of these GPUs has bfloat16, and its family bears it."""
    if (
        model.dtype
        or model.config_dtype == "float16"
        or not gpu_names
        or not all(map(lacks_bfloat16, gpu_names))
    ):
        return model
    family = read_config(fetch_model(model.base or model, weights=False)).get("model_type")
    return model.model_copy(update={"dtype": "float16"}) if family in _WITHIN_FLOAT16 else model
