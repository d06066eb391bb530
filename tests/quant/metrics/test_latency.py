import pytest
import torch
from transformers import AutoModelForCausalLM

from quant.config.measurement import Measurement
from quant.metrics.latency import Decoder, GraphDecoder, probe, probe_lengths
from tests.tiny import tiny_config


@pytest.mark.parametrize(
    ("limit", "lengths"), [(None, (128, 32)), (4096, (128, 32)), (80, (64, 16)), (2, (1, 1))]
)
def test_the_probe_fits_the_model(limit, lengths):
    assert probe_lengths(limit) == lengths


@pytest.mark.parametrize("static", [False, True])
@torch.inference_mode()
def test_steps_are_cached_greedy_decoding(static):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(tiny_config(initializer_range=0.5)).eval()
    expected = prompt = torch.arange(3, 13)[None]
    for _ in range(6):
        expected = torch.cat([expected, model(expected).logits[:, -1:].argmax(dim=-1)], dim=1)

    lengths = []
    model.model.embed_tokens.register_forward_hook(lambda _, args, __: lengths.append(args[0].shape[1]))
    decoder = GraphDecoder(model, prompt, 5) if static else Decoder(model, prompt)
    for _ in range(2):  # the warm-up must leave nothing behind
        tokens = []
        for action in [decoder.prefill, *[decoder.step] * 5]:
            action()
            tokens.append(decoder.token.item())
        assert tokens == expected[0, 10:].tolist()
    assert lengths == [10, 1, 1, 1, 1, 1] * 2


def test_a_mixture_of_experts_is_timed_without_a_graph_and_says_so():
    model = AutoModelForCausalLM.from_config(tiny_config("mixtral")).eval()
    probe(row := Measurement(), model, torch.arange(3, 13), 16, cuda_graphs=True)
    assert (row.cuda_graphs, row.time_ms > 0) == (False, True)
    assert "without a CUDA graph, because the host chooses which of its experts run" in row.notes
