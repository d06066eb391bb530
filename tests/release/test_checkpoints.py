"""Packed checkpoints that release 4ffb8d7 wrote still give its logits."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quantsweep import load_quantized, save_quantized

CHECKPOINTS = Path(__file__).parent / "fixtures/checkpoints"


@pytest.mark.parametrize("name", sorted(folder.name for folder in CHECKPOINTS.iterdir()))
def test_a_checkpoint_gives_the_releases_logits_and_can_be_saved_again(name, tmp_path):
    inputs = load_file(CHECKPOINTS / name / "expected.safetensors")
    expected = inputs.pop("logits").float()
    tolerance = 0.03 if name.endswith("bfloat16") else 1e-5
    model = load_quantized(CHECKPOINTS / name, kernel="plain")
    save_quantized(model, tmp_path)
    for loaded in (model, load_quantized(tmp_path, kernel="plain")):
        with torch.no_grad():
            torch.testing.assert_close(loaded(**inputs).logits.float(), expected, rtol=0, atol=tolerance)
