"""Whether the work fits the cards that people have: counted at Llama-3's shapes, and on the pretend device."""

import pytest
import torch
import transformers

pytest.importorskip("triton")

from benchmarks.cards import CASES, peaks
from benchmarks.counter import Counter
from benchmarks.random_llama import SHAPES, build
from quant.data.mixed import Amount
from quant.methods.steps.distillation import Teacher
from quant.metrics import language
from quant.models import head
from quant.models.footprint import Footprint
from quant.models.original import Original
from quant.models.sampling import sample
from quant.models.streaming import is_streamed
from quant.models.swap import stored_weights
from quant.runtime import writing
from quant.runtime.loaded_model import LoadedModel
from quant.runtime.session import Session
from tests.llama_cpp import sample_text, tiny_gguf_model
from tests.pretend_cuda import pretend_cuda
from tests.tiny import tiny_model, tiny_trial

META = torch.device("meta")
EVAL = {"window": 32, "max_tokens": 128}


@pytest.fixture(autouse=True)
def quick(tmp_path, monkeypatch):
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("quant.metrics.latency.STEPS", 3)


@pytest.mark.parametrize(
    "size, card", [pytest.param(*case, marks=[pytest.mark.slow] * (case != CASES[0])) for case in CASES]
)
def test_a_candidate_and_a_tuned_finalist_fit_the_card(size, card):
    found = peaks(size, card)
    # The head and the embeddings stay on the device in 16 bits, and one of them is rounded in float32.
    assert min(found.candidate, found.finalist) > 3 * 2.1e9
    assert max(found.candidate, found.finalist) <= found.budget
    assert found.streamed == (size == "70B" or card in ("T4", "24"))


def test_a_batch_in_float32_leaves_room_for_the_scores_of_grouped_queries():
    model, budget = build(SHAPES["8B"] | {"num_hidden_layers": 1}, "meta"), 16e9
    original = Original(model, torch.bfloat16, torch.float32, META, budget)
    copy = original.copy()
    tokens = language.Batching.fitting(original, copy, 2048).tokens
    with (counter := Counter()).counting(), torch.no_grad():
        copy.model(torch.zeros(tokens // 2048, 2048, dtype=torch.long, device=META), use_cache=False)
    assert tokens * 32 * 2048 * 12 < counter.costs.peak_bytes <= original.free_bytes(copy) / 2


@pytest.mark.parametrize("gigabytes, streamed", [(14.4, True), (22, False)])
def test_a_model_that_fits_alone_writes_without_being_streamed(gigabytes, streamed):
    with META:
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SHAPES["8B"]))
    original = Original(model, torch.bfloat16, torch.bfloat16, META, gigabytes * 1e9)
    assert not original.resident and is_streamed(original.alone()) == streamed


def test_a_product_by_parts_and_its_gradients_are_the_plain_ones(monkeypatch):
    monkeypatch.setattr(head, "HEAD_PART", 24)
    torch.manual_seed(0)
    hidden, matrix, bias = (torch.randn(shape, requires_grad=True) for shape in [(2, 5, 8), (10, 8), (10,)])
    results = head.product_by_parts(hidden, matrix.__getitem__, 10, bias), hidden @ matrix.T + bias
    found, expected = ([y, *torch.autograd.grad(y.square().sum(), (hidden, matrix))] for y in results)
    torch.testing.assert_close(found, expected)


def test_tuning_gives_the_same_weights_however_little_room_it_has(tmp_path, monkeypatch):
    model = tiny_gguf_model(tmp_path / "m", intermediate_size=256, num_hidden_layers=1, dtype="bfloat16")
    for seed in (0, 1):
        (tmp_path / f"{seed}.txt").write_text(sample_text(seed, words=1000))
    settings = {"method": "gguf", "type": "Q4_0", "tune": 2, "device": "cuda", "eval": EVAL}
    trial = tiny_trial(model, tmp_path / "0.txt", tmp_path / "1.txt", **settings)
    with pretend_cuda(capability=(7, 5)):
        ample = Session("cuda").run(*trial)
        monkeypatch.setattr("quant.methods.steps.tuning.TUNED_NUMBER_BYTES", 10**12)
        tight = Session("cuda").run(*trial)  # Adam's state is on the host, and each block runs again
    assert (ample.status, tight.status) == ("ok", "ok"), (ample.error, tight.error)
    assert "Tuning took" in tight.notes and tight.notes == ample.notes
    assert tight.kl_divergence == pytest.approx(ample.kl_divergence, rel=1e-3)


def test_a_call_that_runs_out_of_memory_goes_on_within_less_and_its_row_says_so(
    llama_dir, text_file, monkeypatch
):
    score, budgets, really_free = LoadedModel.score, [], 50e9

    def limited(loaded, *args, **kwargs):
        budgets.append(round(loaded.device_bytes / 1e9))
        if loaded.device_bytes > really_free:
            raise torch.OutOfMemoryError("CUDA ran out")
        return score(loaded, *args, **kwargs)

    trial = tiny_trial(llama_dir, text_file, method="woq", bits=8, device="cuda", eval=EVAL)
    with pretend_cuda():
        plain = Session("cuda").run(*trial)
        monkeypatch.setattr(LoadedModel, "score", limited)
        row = (session := Session("cuda")).run(*trial)
        assert budgets == [74, 52, 33]
        really_free = 0
        failed = session.run(*trial)
    assert (row.status, row.kl_divergence) == ("ok", plain.kl_divergence)
    assert "ran out of memory, so it went on within 33.1 GB" in row.notes
    assert budgets[3:] == [74, 52, 33, 18]
    assert (failed.status, failed.error) == ("failed", "out of memory: CUDA ran out")


def test_a_model_that_does_not_fit_writes_through_a_rounded_copy_that_is_not_streamed(
    tmp_path, text_file, monkeypatch
):
    folder = tiny_model(tmp_path / "m", num_hidden_layers=6)
    trial, amounts, writers = (
        tiny_trial(folder, text_file, device="cuda", eval=EVAL)[0],
        [Amount("test", 32, 16)],
        [],
    )
    monkeypatch.setattr(writing, "sample", lambda model, *rest: writers.append(model) or sample(model, *rest))
    monkeypatch.setattr(Footprint, "running_bytes", lambda *_: 0)
    with pretend_cuda():
        # The blocks take 442 kB in 16 bits, and what lies outside them takes 33 kB.
        texts = [Session("cuda", device_bytes=size).write(trial, amounts)[0] for size in (1e9, 420e3)]
    assert [{each.bits for each in stored_weights(model)} for model in writers] == [set(), {8}]
    assert not any(map(is_streamed, writers)) and texts[0].shape == texts[1].shape == (2, 16)


def test_windows_that_share_a_pass_give_the_tuning_of_one_at_a_time(
    llama_dir, text_file, calibration_file, monkeypatch
):
    sizes, divergence = [], Teacher.divergence
    monkeypatch.setattr(Teacher, "divergence", lambda *args: sizes.append(len(args[2])) or divergence(*args))
    trial, *data = tiny_trial(
        llama_dir, text_file, calibration_file, "cuda", EVAL, method="gptq", bits=2, tune=2, tune_batch=4
    )
    trial = trial.model_copy(update={"dtype": "float32"})
    with pretend_cuda():
        together = Session("cuda").run(trial, *data)
        assert sizes == [1, 2, 2, 2, 2, 1]
        monkeypatch.setattr(Teacher, "passes", lambda _, places, most: [[place] for place in places])
        apart = Session("cuda").run(trial, *data)
    assert "discarded" not in together.notes
    assert together.kl_divergence == pytest.approx(apart.kl_divergence, rel=1e-3)
