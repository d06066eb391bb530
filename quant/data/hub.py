"""Reads a dataset from the Hub, or from a folder that is laid out like one, through `datasets`."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from quant.config import DataSource
from quant.data.corpus import ChooseClips, Clip
from quant.data.tables import collect_text, pick_column
from quant.errors import InputError, suggest

# A smaller dataset is downloaded whole, because that is the form in which the library finds it offline.
_WHOLE_DOWNLOAD_BYTES = 10**9


def read_dataset(
    source: DataSource, default_split: str, choose: ChooseClips
) -> list[str | None] | list[Clip]:
    """Reads all the rows of a text dataset, or the chosen clips of an audio dataset."""
    import datasets

    with _opened(source, default_split) as dataset:
        features = dataset.features
        strings = [name for name, kind in features.items() if getattr(kind, "dtype", "").endswith("string")]
        column = pick_column(strings, source.column, source.path)
        audio = next((name for name, kind in features.items() if isinstance(kind, datasets.Audio)), None)
        table = dataset.with_format("arrow")  # leaves audio undecoded, which would need torchcodec
        if audio is None:
            return collect_text(text for batch in table.iter(1024) for text in batch[column].to_pylist())
        rows = table[list(choose(len(dataset)))].select([audio, column]).to_pylist()
        return [_clip(number, row[audio], row[column]) for number, row in enumerate(rows)]


def _clip(number: int, audio: dict[str, Any] | None, transcript: str | None) -> Clip:
    if audio is None:
        raise InputError(f"row {number} of the audio dataset has no recording")
    content = audio["bytes"] or Path(audio["path"]).read_bytes()
    return Clip(Path(audio["path"] or f"row {number}").name, content, transcript or "")


@contextlib.contextmanager
def _opened(source: DataSource, default_split: str) -> Iterator[Any]:
    import datasets

    datasets.disable_progress_bars()
    datasets.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as scratch:
        # The library identifies a local file by its path and time, so its cache could serve stale text.
        options: dict[str, Any] = {
            "revision": source.revision,
            "cache_dir": scratch if Path(source.path).is_dir() else None,
        }
        try:
            builder = datasets.load_dataset_builder(source.path, source.config, **options)
            files = builder.config.data_files or {}
            splits = [str(split) for split in files]
            split = source.split or (splits[0] if len(splits) == 1 else default_split)
            name = split.partition("[")[0]
            if splits and name not in splits:
                raise InputError(f"{source.path} has no split {split!r}; {suggest(split, splits)}")
            if len(splits) > 1 and (builder.info.download_size or 0) > _WHOLE_DOWNLOAD_BYTES:
                # The library downloads every split even when asked for one, which is 30 GB for LibriSpeech.
                options |= {"data_files": {name: list(files[name])}, "verification_mode": "no_checks"}
            dataset = datasets.load_dataset(source.path, source.config, split=split, **options)
        except InputError:
            raise
        except Exception as error:  # the library's errors have no common base class
            cause = str(error.__cause__ or error).strip()
            raise InputError(f"cannot load the dataset {source.path}: {cause}") from error
        yield dataset
