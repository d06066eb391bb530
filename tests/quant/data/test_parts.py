"""Which part of a file is read, held out and compared."""

import csv
import json
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from quant.config import CalibrationConfig, DatasetConfig
from quant.config.settings import DatasetStart
from quant.data import ChatData, TextData, load_calibration, load_data, overlap, rows, tables
from quant.data.chats import Chat
from quant.data.load import lacks_calibration
from quant.errors import InputError
from tests.tiny import WORDS, tiny_chats, write_audio, write_chats, write_text


def dataset(path, **fields):
    return DatasetConfig(name="d", path=str(path), **fields)


def split(path):
    scored = load_data(held := dataset(path, hold_out=True))
    return scored, load_calibration(held, None, scored)


def write_rows(path, count):
    """Rows that each hold their own number twice, on two lines."""
    texts = [f'<{n}> é, "{" ".join(random.Random(n).choices(WORDS, k=20))}"\n<{n}>' for n in range(count)]
    if path.suffix == ".parquet":
        pq.write_table(pa.table({"text": texts}), path, row_group_size=count // 10)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("id", "text"), *enumerate(texts)])
    else:
        path.write_text("\n".join(json.dumps({"text": t}) if path.suffix == ".jsonl" else t for t in texts))
    return path


def numbers(data):
    return [int(number) for number in re.findall(r"<(\d+)>", data.text)]


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(rows, "_STRETCH", 1000)
    monkeypatch.setattr(rows, "WHOLE_CALIBRATION", 100_000)
    monkeypatch.setattr(tables, "BLOCK_CHARACTERS", 200)


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv", "parquet"])
def test_a_long_calibration_text_gives_a_small_sample_from_all_over(tmp_path, small_limits, suffix):
    source = CalibrationConfig(path=str(write_rows(tmp_path / f"long.{suffix}", 5000)))
    sample = load_calibration(dataset("pydoc"), source, TextData("other words"))
    found = numbers(sample)
    assert 30_000 < len(sample.text) < 33_000
    assert found == sorted(found) and {number // 500 for number in found} == set(range(10))
    assert '""' not in sample.text


def test_max_tokens_keeps_a_start_and_the_fingerprint_of_the_whole(tmp_path, small_limits, monkeypatch):
    whole = load_data(dataset(path := write_rows(tmp_path / "long.jsonl", 2000)))
    start = load_data(capped := DatasetStart(name="d", path=str(path), max_tokens=100))
    assert whole.text.startswith(start.text) and len(start.text) < 33_000
    assert start.fingerprint == whole.fingerprint

    monkeypatch.setattr(tables, "MAX_TEXT_BYTES", 100_000)
    with path.open("a") as file:
        file.write("\nnever read")
    assert load_data(capped).text == start.text
    with pytest.raises(InputError, match=r"set eval\.max_tokens"):
        load_data(dataset(path))


@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_a_fifth_is_held_out_and_stays_so_as_the_file_grows(tmp_path, suffix):
    scored, held = map(numbers, split(write_rows(tmp_path / f"a.{suffix}", 4000)))
    assert sorted(scored + held) == sorted([*range(4000)] * 2)
    assert 0.12 < len(held) / 8000 < 0.28
    _, later = map(numbers, split(write_rows(tmp_path / f"a.{suffix}", 5000)))
    assert [n for n in later if n < 3900] == [n for n in held if n < 3900]


@pytest.mark.parametrize("count", [2, 3, 10, 200])
def test_any_two_conversations_can_be_split_and_a_repeat_stays_on_one_side(tmp_path, count):
    scored, held = split(write_chats(tmp_path / "a.jsonl", tiny_chats(count=count) * 2))
    assert len(scored.chats) >= len(held.chats) > 0 and len(scored.chats + held.chats) == 2 * count
    assert not set(scored.chats) & set(held.chats)


def test_held_out_rows_that_repeat_scored_text_are_dropped(tmp_path):
    chats = tiny_chats(count=100)
    for chat in chats[:50]:
        chat[1]["content"] = " ".join(WORDS[:60])
    _, held = split(write_chats(tmp_path / "a.jsonl", chats))
    assert held.chats and all(chat.messages in chats[50:] for chat in held.chats)


def test_clips_are_held_out_too(tmp_path):
    scored, held = split(write_audio(tmp_path, clips=6))
    assert sorted(clip.name for clip in scored.clips + held.clips) == [f"{n}.wav" for n in range(6)]


def test_only_data_without_a_validation_split_is_held_out(tmp_path):
    one = dataset(write_text(tmp_path / "train.txt"))
    assert lacks_calibration(one, CalibrationConfig(windows=4)) and lacks_calibration(dataset(tmp_path), None)
    assert not lacks_calibration(one, CalibrationConfig(path="pydoc"))
    write_text(tmp_path / "validation.txt", seed=1)
    assert not lacks_calibration(dataset(tmp_path), None)


@pytest.mark.parametrize(("first", "count"), [(0x4E00, 2000), (0x0E01, 40), (0x3041, 80)])
def test_overlap_is_found_in_scripts_without_spaces(first, count):
    def text(seed, size=300):
        return "".join(chr(first + n) for n in random.Random(seed).choices(range(count), k=size))

    assert overlap.overlap(TextData(text(0)), TextData(text(1) + text(0)[100:160] + text(2)))
    assert not overlap.overlap(TextData(text(0)), TextData(text(1) + text(0)[100:140] + text(2)))


def test_overlap_is_found_across_pieces_and_ways_to_write_an_accent(monkeypatch):
    monkeypatch.setattr(overlap, "_PIECE", 97)
    run = " ".join(WORDS[:49])
    for lead in range(0, 40, 7):
        scored = TextData(f"{'x ' * lead}{run} caf\u00e9 one")
        assert overlap.overlap(scored, TextData(f"y {run.upper()} cafe\u0301 two"))
        assert not overlap.overlap(scored, TextData(f"y {run} cafe two"))


def test_chats_overlap_by_their_answers_and_not_by_a_shared_system_prompt():
    def data(chats):
        return ChatData(tuple(Chat.of(chat, system=" ".join(WORDS)) for chat in chats))

    assert not overlap.overlap(data(tiny_chats(0)), data(tiny_chats(1)))
    assert "the conversation" in overlap.overlap(data(tiny_chats(0)), data(tiny_chats(1) + tiny_chats(0)[:1]))
