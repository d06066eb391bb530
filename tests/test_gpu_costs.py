"""What a trial at Llama-3's shapes asks of a GPU, counted on meta tensors and held to the speed targets."""

import dataclasses
import sys

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import counter, gpu
from benchmarks.costs import DEVICE_BYTES, HOST_BYTES, counted_worker, experts_costs
from benchmarks.counter import Costs
from benchmarks.random_llama import SHAPES, TARGETS
from quant.algorithms.shrinkage import factor_for
from quant.config import MethodConfig
from quant.methods.contract import Job, method_class
from quant.models.layers import Layer

BLOCKS, LAYERS, COLUMNS, BATCHES = 32, 7 * 32, 1_245_184, 19


# The quick tests count the rounding of activations and GPTQ in other number formats.
SLOW = {"fp8-static-kv", "mxfp4-w4a4", "fp8-gptq", "nvfp4-gptq", "gguf-iq2"}


def counted(names):
    """The costs of warm trials on all 32 blocks, which are alike, from models with one block and with two."""
    found = []
    for blocks in (1, 2):
        with counted_worker(SHAPES["8B"] | {"num_hidden_layers": blocks}) as worker:
            first = {"bare": worker.bare_pass(), "cold": worker.run({"method": "base"})[1]}
            first["first gptq"] = worker.run(TARGETS["gptq"][0])[1]
            worker.run(TARGETS["ao_woq"][0])  # the first to use torchao's layout learns it
            worker.run(TARGETS["gguf"][0])  # its statistics cover the head too
            found.append(first | {name: worker.run(TARGETS[name][0])[1] for name in TARGETS if name in names})
    pairs = {
        name: zip(*(dataclasses.astuple(each[name]) for each in found), strict=True) for name in found[0]
    }
    return {name: Costs(*(a + (BLOCKS - 1) * (b - a) for a, b in pair)) for name, pair in pairs.items()}


@pytest.fixture(scope="module")
def costs():
    return counted(TARGETS.keys() - SLOW)


@pytest.fixture(scope="module")
def all_costs():
    return counted(TARGETS)


def test_the_estimate_of_a_bare_pass_is_near_what_a_gpu_measures(costs):
    assert costs["bare"].seconds == pytest.approx(9.3, rel=0.2)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in TARGETS]
)
def test_a_warm_trial_is_within_its_target(request, name):
    costs = request.getfixturevalue("all_costs" if name in SLOW else "costs")
    bare, trial, passes = costs["bare"], costs[name], TARGETS[name][1]
    assert trial.seconds <= passes * bare.seconds
    # Besides the one pass that any trial makes, no kind of cost may take over half of the time that is allowed.
    allowed_s = (passes - 1) * bare.seconds / 2
    assert trial.operations * counter.LAUNCH_S + trial.launches * counter.TRITON_LAUNCH_S <= allowed_s
    assert (trial.bytes_moved - bare.bytes_moved) / counter.BYTES_PER_S <= allowed_s
    assert trial.host_reads <= 2 * LAYERS
    folded_scales = 4 * 32 * (2 * 4096 + 1024 + 14336) * (name == "awq")  # which the node's cache has kept
    assert trial.bytes_uploaded < 10**6 + folded_scales


def test_a_layer_is_one_launch_a_pass_and_gptq_one_for_64_columns(costs):
    probe_passes = 2 + 3 + 32
    assert costs["woq"].launches == LAYERS * (1 + BATCHES + probe_passes)
    assert costs["gptq"].launches == costs["woq"].launches + COLUMNS / 64


def test_a_cold_worker_uploads_the_weights_once(costs):
    assert costs["cold"].bytes_uploaded == pytest.approx(2 * 8.03e9, rel=0.01)
    assert costs["first gptq"].bytes_uploaded < 10**7


@pytest.mark.slow
def test_70_billion_weights_go_through_80_gb():
    with counted_worker(SHAPES["70B"], tokens=10 * 2048) as worker:
        base, cold = worker.run({"method": "base"})
        small, warm = worker.run(TARGETS["woq"][0])
    assert (base.streamed, base.time_ms, round(base.model_size_mb / 1000)) == (True, None, 141)
    assert small.streamed and small.time_ms > 0
    assert warm.bytes_uploaded == pytest.approx(137e9, rel=0.01)
    assert max(cold.peak_bytes, warm.peak_bytes) <= DEVICE_BYTES


@pytest.mark.slow
def test_30_billion_weights_in_experts_go_through_80_gb_in_few_launches():
    found = experts_costs("gguf")
    assert max(costs.peak_bytes for costs in found.values()) <= DEVICE_BYTES / 2
    # One launch rounds 64 columns of 16 gate and up projections, or of 43 down projections.
    experts, attention, ends = 8 * 2048 + 3 * 768, 3 * 2048 + 4096, 2 * 2048
    assert found["trial"].launches == 48 * (experts + attention + ends) / 64
    assert all(costs.operations < 48 * 128 * (2048 + 768) for costs in found.values())


@pytest.mark.parametrize("name", ["gptq", "nvfp4-gptq"])
def test_more_columns_cost_no_more_operations_with_many_experts_than_with_few(name):
    def asked(experts, columns):
        config, meta = MethodConfig(**TARGETS[name][0]), torch.device("meta")
        method = method_class(config)(config, meta, torch.bfloat16)
        layers = [Layer(f"w.{n}", "w", "experts", 64, columns, expert=n) for n in range(experts)]
        method.survey(layers, lambda _: torch.ones(1))
        hessians, held_out = (torch.empty(experts, rows, columns, device=meta) for rows in (columns, 256))
        with (count := counter.Counter()).counting():
            factor = factor_for(hessians, held_out)
            method.quantize_together(
                [Job(layer, held_out[n, :64], 4, hessians[n], factor[n]) for n, layer in enumerate(layers)]
            )
        assert count.costs.launches == columns / 64
        return count.costs.operations

    asked(2, 256)  # uploads the codebook
    assert asked(32, 1024) - asked(32, 256) == asked(2, 1024) - asked(2, 256) == (1024 - 256) / 64
    assert asked(32, 256) - asked(2, 256) <= 30 * 3  # copies of each expert's codes and scales


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux caps a process's data")
def test_code_that_copies_the_weights_on_the_host_fails_before_it_fills_the_machine():
    with counted_worker(SHAPES["70B"] | {"num_hidden_layers": 1}, tokens=2048) as worker:
        head = worker.host_model.lm_head.weight
        with pytest.raises(RuntimeError, match="allocate memory"):
            head.float()
    assert torch.empty_like(head).nbytes > HOST_BYTES  # the cap is lifted, and these pages are never touched


def test_the_gpu_benchmark_runs_on_a_tiny_model(capsys, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_CACHE", "")  # the benchmark sets its own, and this puts ours back
    monkeypatch.setenv("QUANTSWEEP_WEIGHTS_GB", "")
    assert gpu.main(["--tiny"])
    printed = capsys.readouterr().out
    assert all(f"\n{name} " in printed for name in [*TARGETS, "torchao int4"])
