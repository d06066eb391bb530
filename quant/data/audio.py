"""Reads audio folders, and decodes a recording into samples."""

import io
from pathlib import Path

import numpy as np

from quant.data.columns import TEXT_COLUMNS, match
from quant.data.corpus import ChooseClips, Clip
from quant.data.csv_file import CsvFile
from quant.errors import InputError

METADATA = "metadata.csv"


def read_folder(folder: Path, column: str | None, choose: ChooseClips) -> list[Clip]:
    """Reads the chosen clips among those that the folder's metadata.csv lists."""
    wanted = [("file_name", "file name", "filename"), [column] if column else TEXT_COLUMNS]
    table = CsvFile(folder / METADATA, wanted)
    files, texts = (match(table.names, names) for names in wanted)
    if files is None or texts is None:
        raise InputError(
            f"{table.path} needs the columns 'file_name' and {wanted[1][0]!r}, but has "
            f"{', '.join(table.names)}; `column` names the transcripts"
        )
    rows = [(row[files].strip(), row[texts].strip()) for _, row in table.records()]
    clips = []
    for index in choose([transcript for _, transcript in rows]):
        name, transcript = rows[index]
        path = folder / name.replace("\\", "/")
        if not path.is_file():
            raise InputError(f"{folder / METADATA} lists {name!r}, which is not a file in that folder")
        clips.append(Clip(name, path.read_bytes(), transcript))
    return clips


def check_readable(clip: Clip) -> None:
    """Refuses a recording that would fail every trial."""
    import soundfile

    try:
        frames = soundfile.info(io.BytesIO(clip.audio)).frames
    except soundfile.LibsndfileError as error:
        raise InputError(
            f"cannot read {clip.name} ({error.error_string}); use WAV, FLAC, OGG or MP3"
        ) from None
    if not frames:
        raise InputError(f"the recording {clip.name} is empty")


def samples(clip: Clip, rate: int) -> np.ndarray:
    """Decodes a clip into mono float32 samples at the sampling rate `rate`."""
    import soundfile

    channels, recorded = soundfile.read(io.BytesIO(clip.audio), dtype="float32", always_2d=True)
    mono = channels.mean(axis=1)
    if recorded == rate:
        return mono
    from scipy.signal import resample_poly

    return resample_poly(mono, rate, recorded).astype(np.float32)
