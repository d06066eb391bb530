"""Workers that share a call get, to the bit, what one gets alone. The board is the real one, without Ray around it."""

import copy
import dataclasses
import itertools
import shutil
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from orchestrator.dispatch import board
from quant import crew
from quant.config import disk
from quant.config.hardware import cache_dir
from quant.data.mixed import Amount
from quant.models import sampling
from quant.runtime.session import Session
from tests.llama_cpp import sample_text, tiny_gguf_model
from tests.pretend_cuda import pretend_cuda
from tests.tiny import tiny_chats, tiny_model, tiny_trial, write_chats

EVAL = {"window": 32, "max_tokens": 256}
TIMES = ("_s", "_ms", "_iqr", "alloc_mb", "reserv_mb")


class Table:
    """Gives out seats at one board, and counts how often each piece is posted."""

    def __init__(self):
        self.board, self.posts, self._numbers = board.Board(), Counter(), itertools.count()

    def seat(self, pieces=None):
        """One that is dismissed once it has finished so many pieces."""
        left = itertools.count(1)

        def post(number, key, value):
            self.posts[key] += 1
            seat.dismissed |= next(left) == pieces
            self.board.post(number, key, value)

        calls = {name: getattr(self.board, name) for name in ("take", "latest", "drop")} | {"post": post}
        handle = SimpleNamespace(**{name: SimpleNamespace(remote=call) for name, call in calls.items()})
        seat = board.Seat(handle, next(self._numbers), "")
        return seat


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setattr(board.ray, "get", lambda value: value)
    monkeypatch.setattr(board.ray, "put", copy.deepcopy)
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "alone"))
    return Table()


@pytest.fixture
def relay(table, tmp_path, monkeypatch):
    """Has fresh workers do a few pieces each, on two nodes in turn, until one gets through the call."""
    nodes = [tmp_path / "one", tmp_path / "other"]

    def fetch(path):
        found = [file for node in nodes if (file := node / path.relative_to(cache_dir())).exists()]
        path.parent.mkdir(parents=True, exist_ok=True)
        return bool(found and shutil.copy(found[0], path))

    def run(call, pieces, device="cpu"):
        for number in range(100):
            monkeypatch.setenv("QUANTSWEEP_CACHE", str(nodes[number % 2]))
            try:
                with crew.working_in(table.seat(pieces)), crew.fetching_by(fetch):
                    return call(Session(device)), number + 1
            except crew.Dismissed:
                continue
        raise AssertionError("the workers made no progress")

    return run


@pytest.fixture(scope="module")
def files(tmp_path_factory, text_file, calibration_file, gpt2_dir):
    folder = tmp_path_factory.mktemp("crew")
    for seed in (0, 1):
        (folder / f"{seed}.txt").write_text(sample_text(seed, words=2000))
    chats = "{% for m in messages %}{{ m.content }} {{ eos_token }} {% endfor %}"
    return {
        "gguf": (
            tiny_gguf_model(folder / "gguf", "llama", intermediate_size=256),
            folder / "0.txt",
            folder / "1.txt",
        ),
        "experts": (tiny_model(folder / "experts", "mixtral"), text_file, calibration_file),
        "gpt2": (gpt2_dir, text_file, calibration_file),
        "chats": (
            tiny_model(folder / "chats", chat_template=chats),
            *(write_chats(folder / f"{seed}.jsonl", tiny_chats(seed)) for seed in (0, 1)),
        ),
    }


def scores(row):
    assert row.status == "ok", row.error
    return {name: value for name, value in dataclasses.asdict(row).items() if not name.endswith(TIMES)}


CASES = {
    "a tuned file with replies": (
        "gguf",
        {"method": "gguf", "target_mb": 0.16, "fold_scales": True, "tune": 10, "tune_batch": 2},
    ),
    "experts of mixed widths": ("experts", {"method": "awq", "target_bits": 4.6, "rounding": "gptq"}),
    "a fixed damping": ("gpt2", {"method": "gptq", "bits": 3, "damping": 0.01}),
    "in sequence": (
        "gpt2",
        {"method": "woq", "rounding": "gptq", "bits": 4, "sequential": True, "guided": True},
    ),
    "chats": ("chats", {"method": "woq", "bits": 4, "rounding": "gptq", "activations": "int8"}),
}


def case(files, name, device="cpu"):
    kind, settings = CASES[name]
    replies = {"answers": 3, "answer_tokens": 16} if "replies" in name else {}
    extra = {"score": "all"} if kind == "chats" else {}
    return tiny_trial(*files[kind], device=device, eval=EVAL | replies | extra, **settings)


@pytest.mark.parametrize("name", CASES)
def test_a_trial_that_passes_between_workers_and_nodes_has_the_same_row_and_repeats_no_piece(
    files, table, relay, name
):
    trial = case(files, name)
    expected = scores(Session("cpu").run(*trial))
    row, workers = relay(lambda session: session.run(*trial), 7)
    assert scores(row) == expected
    assert workers > 1 and set(table.posts.values()) == {1}


@pytest.mark.slow
def test_it_is_the_same_on_a_gpu(files, table, relay):
    with pretend_cuda():
        trial = case(files, "a tuned file with replies", "cuda")
        expected = scores(Session("cuda").run(*trial))
        assert scores(relay(lambda session: session.run(*trial), 29, "cuda")[0]) == expected


def test_it_is_the_same_without_a_disk(files, table, relay, monkeypatch):
    trial = case(files, "experts of mixed widths")
    expected = scores(Session("cpu").run(*trial))
    monkeypatch.setattr(disk, "_SPARE_BYTES", 10**18)
    assert scores(relay(lambda session: session.run(*trial), 9)[0]) == expected


def test_it_is_the_same_when_a_node_has_lost_its_files(files, table, relay, tmp_path):
    trial = case(files, "a fixed damping")
    expected = scores(Session("cpu").run(*trial))

    def run(session):
        shutil.rmtree(tmp_path / "one", ignore_errors=True)
        return session.run(*trial)

    assert scores(relay(run, 2)[0]) == expected


def test_helpers_that_run_beside_a_worker_do_some_of_its_pieces(files, table, tmp_path, monkeypatch):
    trial = case(files, "a tuned file with replies")
    expected = scores(Session("cpu").run(*trial))
    monkeypatch.setenv("QUANTSWEEP_CACHE", str(tmp_path / "shared"))
    sessions = [Session("cpu") for _ in range(3)]
    for session in sessions:  # transformers cannot load two models at once
        assert session.load(trial[0]).original

    def work(call, seat):
        with crew.working_in(seat):
            return call(*trial)

    seats = [table.seat() for _ in sessions]
    with ThreadPoolExecutor(3) as threads:
        row, *_ = threads.map(work, [sessions[0].run, sessions[1].help, sessions[2].help], seats)
    assert scores(row) == expected
    assert all(table.board.leave(seat.number) for seat in seats)


def test_scores_of_other_weights_are_not_taken(files, table, relay, monkeypatch):
    """A GPU need not round the same way twice."""
    trial = tiny_trial(*files["gpt2"], eval=EVAL, method="woq", bits=4)
    expected = scores(Session("cpu").run(*trial))
    with monkeypatch.context() as patch:
        patch.setattr("quant.methods.codebook.clipped", lambda weight, _: weight * 0.9)
        assert relay(lambda session: session.run(*trial), None)[0].kl_divergence != expected["kl_divergence"]
    assert scores(relay(lambda session: session.run(*trial), None)[0]) == expected


def test_the_mixed_text_is_the_same_and_a_death_loses_a_quarter_of_a_batch_at_most(files, table, monkeypatch):
    trial, amounts = (
        case(files, "a fixed damping")[0],
        [Amount("test", 192, 64), Amount("validation", 64, 64)],
    )
    draws, drawn, deaths = [], sampling.drawn, []

    def dying(*args):
        draws.append(len(args[0]))
        if len(draws) in deaths:
            raise crew.Dismissed
        return drawn(*args)

    monkeypatch.setattr(sampling, "drawn", dying)
    expected, steps = Session("cpu").write(trial, amounts), len(draws)
    assert set(draws) == {2} and steps > 64
    deaths.append(2 * steps - 2)
    with crew.working_in(table.seat()), pytest.raises(crew.Dismissed):
        Session("cpu").write(trial, amounts)
    with crew.working_in(table.seat()):
        assert all(map(np.array_equal, Session("cpu").write(trial, amounts), expected))
    assert len(draws) <= 2 * steps + 16


def test_a_piece_that_fails_is_left_to_the_next_worker(table):
    with crew.working_in(table.seat()), pytest.raises(ZeroDivisionError):
        list(crew.shared(str, [1, 0], lambda number: 1 / number))
    with crew.working_in(table.seat()):
        assert list(crew.shared(str, [1, 0], lambda number: "later")) == [1.0, "later"]


def test_values_keep_their_tensors(table):
    value = {
        "a": torch.tensor(1.5, dtype=torch.bfloat16),
        "b": [torch.arange(6).view(2, 3).T, torch.empty(0, 2), None],
    }
    with crew.working_in(table.seat()):
        torch.testing.assert_close(crew.once("name", lambda: value), value, rtol=0, atol=0)
