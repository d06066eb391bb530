"""Reads text, chats and speech into plain objects that can be sent to a worker. It imports no torch."""

from quant.data.corpus import ChatData, Clip, Data, MixedData, SpeechData, TextData
from quant.data.load import DATASET_PRESETS, load_calibration, load_data

__all__ = [
    "DATASET_PRESETS",
    "ChatData",
    "Clip",
    "Data",
    "MixedData",
    "SpeechData",
    "TextData",
    "load_calibration",
    "load_data",
]
