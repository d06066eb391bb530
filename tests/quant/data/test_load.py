import io
import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from quant.config import CalibrationConfig, DatasetConfig
from quant.data import Clip, load_calibration, load_data, tables
from quant.data.audio import samples
from quant.errors import InputError
from tests.tiny import write_audio, write_text

ROWS = ["Café, s'il vous plaît", "NA", "007; two\nlines"]
JOINED = "\n\n".join(ROWS)
CSV = 'id,text\n1,"Café, s\'il vous plaît"\n2,NA\n3,"007; two\nlines"\n'


def dataset(path, **fields):
    return DatasetConfig(name="d", path=str(path), **fields)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", JOINED),
        ("windows.TXT", "\ufeff" + JOINED.replace("\n", "\r\n")),
        ("rows.jsonl", "\n\n".join(json.dumps({"id": 1, "text": row}) for row in ROWS)),
        ("only.jsonl", "\ufeff" + "\r\n".join(json.dumps({"body": row}, ensure_ascii=False) for row in ROWS)),
        ("clean.csv", CSV),
        ("excel.csv", "\ufeff" + CSV.replace("\n", "\r\n") + ",\r\n\r\n"),
        ("title.csv", "My notes,\n\n" + CSV.replace("text", " Text ")),
        ("semicolons.csv", 'id;text\n1;Café, s\'il vous plaît\n;\n2;NA\n3;"007; two\nlines"'),
        ("tabs.csv", 'text\tid\nCafé, s\'il vous plaît\t1\nNA\t2\n"007; two\nlines"\t3\n'),
        ("one-column.csv", 'text\nCafé, s\'il vous plaît\nNA\n"007; two\nlines"\n'),
    ],
)
def test_files_as_people_save_them_give_the_same_text(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    assert load_data(dataset(tmp_path / name)).text == JOINED


def test_parquet_keeps_empty_rows_and_takes_a_named_column(tmp_path):
    pq.write_table(pa.table({"text": ["a", "", "b"], "other": ROWS}), path := tmp_path / "rows.parquet")
    assert load_data(dataset(path)).text == "a\n\n\n\nb"
    assert load_data(dataset(path, column="other")).text == JOINED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("latin.txt", "café".encode("latin-1"), "save it as UTF-8"),
        ("wide.txt", "cafe".encode("utf-16-le"), "save it as UTF-8"),
        ("empty.txt", b" \n", "is empty"),
        ("notes.docx", b"x", "text is read from"),
        ("bad.jsonl", b'{"text": "a"}\n{"text": \n', "line 2"),
        ("two.jsonl", b'{"a": "x", "b": "y"}', "set `column` to one of a, b"),
        ("number.jsonl", b'{"text": "a"}\n{"text": 5}', "line 2"),
        ("half.jsonl", b'{"text": "\\ud83d"}', "not a character"),
        ("unquoted.csv", b"id,text\n1,a\n2,b, c\n", "line 3: 3 cells"),
        ("open-quote.csv", b'id,text\n1,"a\n2,b\n', "unexpected end of data"),
        ("headless.csv", b"a\nb\n", "no header with 'text'"),
        ("bad.parquet", b"PAR1", "not a readable Parquet file"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        load_data(dataset(tmp_path / name))


def test_missing_and_oversized_files_are_refused(tmp_path):
    with pytest.raises(InputError, match="there is no file"):
        load_data(dataset(tmp_path / "huge.txt"))
    with open(tmp_path / "huge.txt", "wb") as file:
        file.write(b"some words\n" * 50_000)
        file.truncate(tables.MAX_TEXT_BYTES + 1)
    with pytest.raises(InputError, match="over the limit of 256 MiB"):
        load_data(dataset(tmp_path / "huge.txt"))


def test_a_dataset_folder_goes_through_datasets_and_is_never_served_stale(tmp_path):
    for split in ("test", "validation"):
        pq.write_table(pa.table({"text": [f"{split} one", "", "two"]}), tmp_path / f"{split}.parquet")
    scored = load_data(dataset(tmp_path))
    assert scored.text == "test one\n\n\n\ntwo"
    assert load_calibration(dataset(tmp_path), None, scored).text.startswith("validation one")
    with pytest.raises(InputError, match="no split 'tset'; did you mean 'test'"):
        load_data(dataset(tmp_path, split="tset"))

    before = (tmp_path / "test.parquet").stat()
    pq.write_table(pa.table({"text": ["replaced"]}), tmp_path / "test.parquet")
    os.utime(tmp_path / "test.parquet", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load_data(dataset(tmp_path)).text == "replaced"


def test_an_audio_dataset_gives_the_same_clips_as_its_folder(tmp_path):
    folder = load_data(dataset(write_audio(tmp_path / "folder")), max_samples=2)
    assert [clip.name for clip in folder.clips] == ["0.wav", "1.wav"]
    clips = load_data(dataset(tmp_path / "folder")).clips
    rows = [{"audio": {"bytes": c.audio, "path": c.name}, "text": c.transcript} for c in clips]
    features = {"audio": {"_type": "Audio"}, "text": {"dtype": "string", "_type": "Value"}}
    table = pa.Table.from_pylist(rows, metadata={"huggingface": json.dumps({"info": {"features": features}})})
    (tmp_path / "hub").mkdir()
    pq.write_table(table, tmp_path / "hub" / "test.parquet")
    assert load_data(dataset(tmp_path / "hub"), max_samples=2) == folder


def test_missing_and_unreadable_recordings_are_named(tmp_path):
    write_audio(tmp_path)
    (tmp_path / "1.wav").write_bytes(b"not audio")
    with pytest.raises(InputError, match=r"cannot read 1\.wav"):
        load_data(dataset(tmp_path))
    (tmp_path / "1.wav").unlink()
    with pytest.raises(InputError, match=r"lists '1\.wav'"):
        load_data(dataset(tmp_path))


def test_stereo_at_another_rate_becomes_the_same_mono_tone():
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    soundfile.write(file := io.BytesIO(), np.stack([0.2 * tone, 0.6 * tone], axis=1), 44100, format="flac")
    expected = 0.4 * np.sin(2 * np.pi * 440 * np.arange(16000) / 16000)
    found = samples(Clip("tone", file.getvalue(), ""), 16000)
    np.testing.assert_allclose(found[50:-50], expected[50:-50], atol=2e-3)


def test_pydoc_brings_calibration_text_of_its_own():
    scored = load_data(dataset("pydoc"))
    other = load_calibration(dataset("pydoc"), None, scored)
    assert min(len(scored.text), len(other.text)) > 50_000
    assert not set(scored.text.split("\n\n")) & set(other.text.split("\n\n"))


def test_calibration_must_be_named_and_must_not_overlap(tmp_path, text_file):
    scored = load_data(dataset(text_file))
    with pytest.raises(InputError, match="has no other split"):
        load_calibration(dataset(text_file), None, scored)
    other = write_text(tmp_path / "other.txt", seed=5)
    source = CalibrationConfig(path=str(other))
    assert load_calibration(dataset(text_file), source, scored).fingerprint != scored.fingerprint
    other.write_text(other.read_text() + " " + "  ".join(scored.text.upper().split()[1003:1060]))
    with pytest.raises(InputError, match="overlaps dataset d"):
        load_calibration(dataset(text_file), source, scored)

    first, second = write_audio(tmp_path / "a"), write_audio(tmp_path / "b", clips=1)
    with pytest.raises(InputError, match=r"the recording 0\.wav"):
        load_calibration(dataset(first), CalibrationConfig(path=str(second)), load_data(dataset(first)))
