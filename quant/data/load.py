"""Loads the data that a spec's dataset or calibration entry names."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from quant.config import CalibrationConfig, DatasetConfig, DataSource
from quant.config.settings import DatasetStart
from quant.data import audio, hub, tables
from quant.data.columns import CHAT_COLUMNS, PAIR_COLUMNS, TEXT_COLUMNS
from quant.data.corpus import ChooseClips, Clip, Data, MixedData, SpeechData, evenly_spaced, given
from quant.data.csv_file import CsvFile, Names
from quant.data.mixed import MIXED
from quant.data.overlap import overlap
from quant.data.pydoc import read_pydoc
from quant.data.rows import Rows, choose_clips
from quant.errors import InputError

DATASET_PRESETS = {
    "wikitext": DataSource(path="Salesforce/wikitext", config="wikitext-2-raw-v1"),
    "librispeech": DataSource(path="openslr/librispeech_asr", config="clean"),
    "pydoc": DataSource(path="pydoc"),
    MIXED: DataSource(path=MIXED),
}
_SOURCE_FIELDS = set(DataSource.model_fields)


def load_data(dataset: DatasetConfig, max_samples: int | None = None) -> Data:
    """Loads the data that is scored. Of clips or conversations, it keeps the first `max_samples`."""

    def choose(transcripts: Sequence[str]) -> Sequence[int]:
        if dataset.hold_out:
            return choose_clips(transcripts, dataset.path, False, max_samples)
        return range(len(transcripts))[:max_samples]

    if dataset.path == MIXED:
        return _mixed(dataset, "test")
    max_tokens = dataset.max_tokens if isinstance(dataset, DatasetStart) else None
    with _opened(dataset, "test", choose) as found:
        data = found.scored(dataset.hold_out, max_tokens, max_samples) if isinstance(found, Rows) else found
    return _blended(dataset, data, "test")


def lacks_calibration(dataset: DatasetConfig, calibration: CalibrationConfig | None) -> bool:
    """Whether the only data to calibrate and search on is a part of the dataset that is held out."""
    if _named(calibration) or dataset.path in DATASET_PRESETS:
        return False
    return _is_single(dataset.path) or "validation" not in hub.split_names(dataset)


def load_calibration(dataset: DatasetConfig, calibration: CalibrationConfig | None, scored: Data) -> Data:
    """Loads the data to calibrate and search on, and refuses data that overlaps the scored data."""
    return _blended(dataset, _load_calibration(dataset, calibration, given(scored) or scored), "validation")


def _load_calibration(dataset: DatasetConfig, calibration: CalibrationConfig | None, scored: Data) -> Data:
    windows, named = (calibration or CalibrationConfig()).windows, _named(calibration)
    if dataset.hold_out and not named and dataset.path != MIXED:
        return _held_out(dataset, windows, scored)
    if "path" not in named:
        if _is_single(dataset.path):
            raise InputError(
                f"dataset {dataset.name} has no other split, so it needs `hold_out: true` and no other source "
                "under `calibration`, or else other data, as in `calibration: {path: ./other.txt}`"
            )
        named = dataset.model_dump(include=_SOURCE_FIELDS) | {"split": "validation"} | named
    data: Data
    if (source := DataSource(**named)).path == MIXED:
        data = _mixed(source, "validation")
    else:
        with _opened(source, "validation", lambda clips: evenly_spaced(len(clips), windows)) as found:
            data = found.calibration(windows) if isinstance(found, Rows) else found
    if data.kind != scored.kind:
        raise InputError(f"dataset {dataset.name} is {scored.kind}, but the calibration data is {data.kind}")
    if common := overlap(scored, data):
        raise InputError(
            f"the calibration data overlaps dataset {dataset.name}, which would flatter the scores: "
            f"both hold {common}. Without `calibration.path`, a part of a single file is held out"
        )
    return data


def _mixed(source: DataSource, split: Literal["test", "validation"]) -> MixedData:
    if source.split not in (None, split) or source.config or source.column or source.revision:
        raise InputError(f"{MIXED} is written by the model, and takes no split, config, column or revision")
    return MixedData(split)


def _blended(dataset: DatasetConfig, data: Data, split: Literal["test", "validation"]) -> Data:
    if not dataset.blend or isinstance(data, MixedData):
        return data
    if isinstance(data, SpeechData):
        raise InputError(f"dataset {dataset.name} is speech, and only text or chats blend with {MIXED}")
    return MixedData(split, data)


def _held_out(dataset: DatasetConfig, windows: int, scored: Data) -> Data:
    with _opened(dataset, "test", lambda texts: choose_clips(texts, dataset.path, True, windows)) as found:
        if isinstance(found, Rows):
            assert not isinstance(scored, SpeechData | MixedData)
            return found.held_out(windows, scored)
    if common := overlap(scored, found):
        raise InputError(f"dataset {dataset.name} holds {common} twice, with different transcripts")
    return found


def _named(calibration: CalibrationConfig | None) -> dict[str, str]:
    return calibration.model_dump(include=_SOURCE_FIELDS, exclude_none=True) if calibration else {}


def _is_single(name: str) -> bool:
    """Whether this is a file or an audio folder, which have no splits."""
    path = Path(name)
    return path.is_absolute() and (not path.is_dir() or (path / audio.METADATA).exists())


@contextlib.contextmanager
def _opened(source: DataSource, default_split: str, choose: ChooseClips) -> Iterator[Rows | SpeechData]:
    if preset := DATASET_PRESETS.get(source.path):
        own = source.model_dump(include=_SOURCE_FIELDS - {"path"}, exclude_none=True)
        source = preset.model_copy(update=own)
    path, column = Path(source.path), source.column
    try:
        if source.path == "pydoc":
            paragraphs = read_pydoc(source.split or default_split)
            yield Rows(tables.RecordList("pydoc", [{"text": text} for text in paragraphs]), None)
        elif not _is_single(source.path):
            with hub.open_split(source, default_split) as split:
                yield _speech(split.clips(column, choose), path) if split.audio else Rows(split, column)
        elif not path.exists():
            raise InputError(f"there is no file or folder {path}")
        elif source.split or source.config:
            raise InputError(f"{path} has no splits or configs; remove `split` and `config`")
        elif path.is_dir():
            yield _speech(audio.read_folder(path, column, choose), path)
        else:
            yield _file_rows(path, column)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source.path}: {error.strerror or error}") from error


def _speech(clips: Sequence[Clip], source: object) -> SpeechData:
    for clip in clips:
        audio.check_readable(clip)
    if not any(clip.transcript.strip() for clip in clips):
        raise InputError(f"{source} has no transcripts")
    return SpeechData(tuple(clips))


def _file_rows(path: Path, column: str | None) -> Rows:
    match path.suffix.lower():
        case ".txt":
            return Rows(tables.TextFile(path), None)
        case ".jsonl" | ".json":
            return Rows(tables.json_table(path), column)
        case ".csv" | ".tsv":
            usual: list[Names] = [[TEXT_COLUMNS + CHAT_COLUMNS], [[name] for name in PAIR_COLUMNS]]
            return Rows(CsvFile(path, [[column]]) if column else CsvFile(path, *usual), column)
        case ".parquet":
            return Rows(tables.ParquetFile(path), column)
    raise InputError(f"{path}: text is read from .txt, .jsonl, .json, .csv, .tsv and .parquet files")
