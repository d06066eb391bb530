import pytest
import torch
import transformers

from quant.models.checkpoint import config_parameters, config_shape
from quant.models.footprint import Footprint
from quant.models.original import Original

LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}


@pytest.mark.parametrize("dtype, least_gb", [(torch.bfloat16, 31.7), (torch.float32, 63.8)])
def test_a_plan_and_a_worker_agree_on_streaming_but_for_a_few_percent(dtype, least_gb):
    # 16.06 GB of weights, 32.12 GB more to widen them, 7.85 GB for a copy of the blocks, and 7.75 GB to work in.
    config = transformers.LlamaConfig(**LLAMA_8B)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    planned = Footprint.estimated(config_parameters(config.to_dict()), config_shape(config.to_dict()))
    for share in (0.99, 1.03):
        room = share * least_gb * 1e9
        worker = Original(model, torch.bfloat16, dtype, torch.device("meta"), room)
        assert worker.resident == planned.stays(2, dtype.itemsize, room) == (share > 1)
