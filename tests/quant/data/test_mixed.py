import pytest

from quant.config import CalibrationConfig, DatasetConfig
from quant.data import load_calibration, load_data
from quant.data.mixed import IDENTITY, Amount, starts
from quant.data.prompts import CALIBRATED, UNSEEN
from quant.errors import InputError
from tests.tiny import write_audio


def test_the_parts_share_no_prompt_and_calibration_lacks_some_kinds():
    parts = {part: starts(part, 400) for part in ("calibration", "validation", "test")}
    texts = [{start.text for start in found} for found in parts.values()]
    every = [text for kind in (CALIBRATED | UNSEEN).values() for texts in kind for text in texts]
    assert sorted(text for part in texts for text in part) == sorted(every)
    assert {start.kind for start in parts["calibration"]} == set(CALIBRATED)
    assert {start.kind for start in parts["validation"][:9]} == {*CALIBRATED, *UNSEEN}


def test_the_prompts_are_those_that_stored_rows_were_measured_with():
    """A change here gives every trial on `mixed` a new id. If it is meant, say so in upgrading.md."""
    assert IDENTITY == "525d2c308df2cfb5"


@pytest.mark.parametrize(
    ("tokens", "window", "shape"),
    [(2304, 256, (18, 128)), (16384, 512, (64, 256)), (10**6, 2048, (976, 1024)), (96, 32, (3, 32))],
)
def test_documents_grow_with_the_amount_and_fit_a_window(tokens, window, shape):
    amount = Amount("test", tokens, window)
    assert (amount.count, amount.length) == shape


def test_it_cannot_be_calibrated_on_its_test_part_or_blended_with_speech(tmp_path):
    dataset = DatasetConfig(name="mixed", path="mixed")
    with pytest.raises(InputError, match="takes no split"):
        load_calibration(dataset, CalibrationConfig(split="test"), load_data(dataset))
    with pytest.raises(InputError, match="only text or chats blend"):
        load_data(DatasetConfig(name="clips", path=str(write_audio(tmp_path)), blend=True))
