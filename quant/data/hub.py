"""Reads a dataset from the Hub, or from a folder that is laid out like one, through `datasets`."""

import contextlib
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from quant.config import DataSource
from quant.data.columns import TextColumn, choose_columns
from quant.data.corpus import ChooseClips, Clip
from quant.data.revisions import pinned_builder
from quant.data.tables import Columns, Records, Table
from quant.errors import InputError, suggest

# A smaller dataset is downloaded whole, because that is the form in which the library finds it offline.
_WHOLE_DOWNLOAD_BYTES = 10**9
_BATCH = 128


class Split(Table):
    """One split of a dataset."""

    def __init__(self, source: str, dataset: Any) -> None:
        import datasets

        self.source, self.extent = source, len(dataset)
        self._rows = dataset.with_format("arrow")  # leaves audio undecoded, which would need torchcodec
        kinds = dataset.features.items()
        self.audio = next((name for name, kind in kinds if isinstance(kind, datasets.Audio)), None)

    def _from(self, start: int, stop: int, columns: Columns) -> Records:
        names = [name for name in self._rows.column_names if name != self.audio]
        names = [name for name in names if columns is None or name in columns]
        for first in range(start, stop, _BATCH):
            batch = self._rows[first : min(first + _BATCH, stop)].select(names)
            for number, record in enumerate(batch.to_pylist(), start=first + 1):
                yield f"row {number}", record

    def clips(self, column: str | None, choose: ChooseClips) -> list[Clip]:
        """The chosen clips of an audio dataset."""
        first = [record for _, record in islice(self.records(), _BATCH)]
        if not first or not isinstance(found := choose_columns(first, column, self.source), TextColumn):
            raise InputError(f"{self.source} has no transcripts")
        transcripts = [found.read(record) or "" for _, record in self.records(found.names)]
        chosen = list(choose(transcripts))
        recordings = self._rows[chosen][self.audio].to_pylist()
        return [
            _clip(number, audio, transcripts[index])
            for number, (index, audio) in enumerate(zip(chosen, recordings, strict=True))
        ]


def _clip(number: int, audio: dict[str, Any] | None, transcript: str) -> Clip:
    if audio is None:
        raise InputError(f"row {number} of the audio dataset has no recording")
    content = audio["bytes"] or Path(audio["path"]).read_bytes()
    return Clip(Path(audio["path"] or f"row {number}").name, content, transcript)


def split_names(source: DataSource) -> list[str]:
    """The splits that a dataset has. None of its data is downloaded."""
    with _builder_options(source) as options, _causes(source):
        return _splits(pinned_builder(source, **options))


@contextlib.contextmanager
def open_split(source: DataSource, default_split: str) -> Iterator[Split]:
    """The split that the source names, or else its only one, or else the default."""
    with _builder_options(source) as options:
        with _causes(source):
            builder = pinned_builder(source, **options)
            splits = _splits(builder)
            split = source.split or (splits[0] if len(splits) == 1 else default_split)
            name = split.partition("[")[0]
            if splits and name not in splits:
                raise InputError(f"{source.path} has no split {split!r}; {suggest(split, splits)}")
            files, checks = builder.config.data_files or {}, None
            if len(files) > 1 and (builder.info.download_size or 0) > _WHOLE_DOWNLOAD_BYTES:
                # The library downloads every split even when asked for one, which is 30 GB for LibriSpeech.
                builder = pinned_builder(source, data_files={name: list(files[name])}, **options)
                checks = "no_checks"
            builder.download_and_prepare(verification_mode=checks)
            dataset = builder.as_dataset(split)
        yield Split(source.path, dataset)


def _splits(builder: Any) -> list[str]:
    return [str(split) for split in builder.config.data_files or builder.info.splits or ()]


@contextlib.contextmanager
def _builder_options(source: DataSource) -> Iterator[dict[str, Any]]:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        # The library identifies a local file by its path and time, so its cache could serve stale text.
        yield {"cache_dir": scratch if Path(source.path).is_dir() else None}


@contextlib.contextmanager
def _causes(source: DataSource) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the library's errors have no common base class
        causes = [str(each).strip() or type(each).__name__ for each in (error, error.__cause__) if each]
        cause = ": ".join(dict.fromkeys(causes))
        raise InputError(f"cannot load the dataset {source.path}: {cause}") from error
