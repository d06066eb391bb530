"""Packed checkpoints that the releases wrote still give their logits."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from quantsweep import load_quantized, save_quantized

CHECKPOINTS = sorted(Path(__file__).parent.glob("fixtures*/checkpoints/*"))


@pytest.mark.parametrize("folder", CHECKPOINTS, ids=lambda folder: folder.name)
def test_a_checkpoint_gives_the_releases_logits_and_can_be_saved_again(folder, tmp_path):
    inputs = load_file(folder / "expected.safetensors")
    expected = inputs.pop("logits").float()
    tolerance = 0.03 if folder.name.endswith("bfloat16") else 1e-5
    model = load_quantized(folder, kernel="plain")
    save_quantized(model, tmp_path)
    for loaded in (model, load_quantized(tmp_path, kernel="plain")):
        with torch.no_grad():
            torch.testing.assert_close(loaded(**inputs).logits.float(), expected, rtol=0, atol=tolerance)
