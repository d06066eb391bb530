"""Loads the data that a spec's dataset or calibration entry names."""

from collections.abc import Sequence
from pathlib import Path

from quant.config import CalibrationConfig, DatasetConfig, DataSource
from quant.data import audio, tables
from quant.data.corpus import ChooseClips, Clip, Data, SpeechData, TextData, evenly_spaced, overlap
from quant.data.hub import read_dataset
from quant.data.pydoc import read_pydoc
from quant.errors import InputError

DATASET_PRESETS = {
    "wikitext": DataSource(path="Salesforce/wikitext", config="wikitext-2-raw-v1"),
    "librispeech": DataSource(path="openslr/librispeech_asr", config="clean"),
    "pydoc": DataSource(path="pydoc"),
}
_SOURCE_FIELDS = set(DataSource.model_fields)


def load_data(dataset: DatasetConfig, max_samples: int | None = None) -> Data:
    """Loads the data that is scored. Of a speech dataset, it keeps the first `max_samples` clips."""
    return _load(dataset, "test", lambda count: range(count)[:max_samples])


def load_calibration(dataset: DatasetConfig, calibration: CalibrationConfig | None, scored: Data) -> Data:
    """Loads the data to calibrate and search on, and refuses data that overlaps the scored data."""
    settings = calibration or CalibrationConfig()
    given = settings.model_dump(include=_SOURCE_FIELDS, exclude_none=True)
    if settings.path is None:
        path = Path(dataset.path)
        if path.is_absolute() and (path.is_file() or (path / audio.METADATA).exists()):
            raise InputError(
                f"dataset {dataset.name} is local, so the spec must name other data to calibrate or search "
                "on, as in `calibration: {path: ./other.txt}`"
            )
        given = dataset.model_dump(include=_SOURCE_FIELDS) | {"split": "validation"} | given
    data = _load(DataSource(**given), "validation", lambda count: evenly_spaced(count, settings.windows))
    if data.kind != scored.kind:
        raise InputError(f"dataset {dataset.name} is {scored.kind}, but the calibration data is {data.kind}")
    if common := overlap(scored, data):
        raise InputError(
            f"the calibration data overlaps dataset {dataset.name}, which would flatter the scores: "
            f"both hold {common}"
        )
    return data


def _load(source: DataSource, default_split: str, choose: ChooseClips) -> Data:
    if preset := DATASET_PRESETS.get(source.path):
        own = source.model_dump(include=_SOURCE_FIELDS - {"path"}, exclude_none=True)
        source = preset.model_copy(update=own)
    try:
        rows = _read(source, default_split, choose)
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source.path}: {error.strerror or error}") from error

    if clips := tuple(row for row in rows if isinstance(row, Clip)):
        for clip in clips:
            audio.check_readable(clip)
        if not any(clip.transcript.strip() for clip in clips):
            raise InputError(f"{source.path} has no transcripts")
        return SpeechData(clips)
    text = "\n\n".join(row for row in rows if isinstance(row, str))
    if not text.strip():
        raise InputError(f"{source.path} is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can hold half of a surrogate pair
        raise InputError(f"{source.path} holds {text[error.start]!r}, which is not a character") from None
    return TextData(text)


def _read(source: DataSource, default_split: str, choose: ChooseClips) -> Sequence[str | Clip | None]:
    path, column = Path(source.path), source.column
    if source.path == "pydoc":
        return read_pydoc(source.split or default_split)
    if not path.is_absolute() or (path.is_dir() and not (path / audio.METADATA).exists()):
        return read_dataset(source, default_split, choose)
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    if source.split or source.config:
        raise InputError(f"{path} has no splits or configs; remove `split` and `config`")
    if path.is_dir():
        return audio.read_folder(path, column, choose)
    match path.suffix.lower():
        case ".txt":
            return [tables.read_text(path)]
        case ".jsonl":
            return tables.read_jsonl(path, column)
        case ".csv":
            return [text for (text,) in tables.read_csv(path, [[column] if column else tables.TEXT_COLUMNS])]
        case ".parquet":
            return tables.read_parquet(path, column)
    raise InputError(f"{path}: text is read from .txt, .jsonl, .csv and .parquet files")
