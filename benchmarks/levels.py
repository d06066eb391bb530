"""Draws docs/reference/levels.png: the 16 levels that each function gives one row of a real model."""

from pathlib import Path

import matplotlib.pyplot as plt
import torch
from torch import nn

from benchmarks.real import Case, parser
from quant import quantize
from quant.config.functions import POOL
from quant.models.layers import find_layers
from quant.models.loading import load_weights
from quant.models.sources import fetch_model


def main() -> None:
    options = parser(__doc__).parse_args()
    resolved = Case(options, 512).model
    model, _ = load_weights(resolved, fetch_model(resolved), torch.float32)
    layers = find_layers(model)
    layer = max(layers[len(layers) // 2 :], key=lambda each: each.columns)
    row = nn.Sequential(nn.Linear(layer.columns, 1))
    row[0].weight.data = weights = layer.matrix(model)[:1].float()

    figure, (top, bottom) = plt.subplots(
        2, figsize=(8, 6.5), sharex=True, height_ratios=(1, 5), layout="constrained"
    )
    top.hist(weights[0], bins=80, color="0.6")
    top.set(title=f"{Path(options.model).name}, {layer.name}, row 0", ylabel="weights", yticks=[])
    for function in POOL:
        stored = quantize(row, "comb", function=function.name, bits=4)[0].stored
        bottom.plot(
            stored.format.table(stored.decoded()[1]).flatten(),
            [function.id] * 16,
            "|",
            markersize=11,
            markeredgewidth=1.8,
        )
    bottom.set_yticks(range(len(POOL)), [f"comb_{function.id} {function.name}" for function in POOL])
    bottom.invert_yaxis()
    bottom.set_xlabel("levels at 4 bits, fitted by nlr")
    figure.savefig(Path(__file__).parent.parent / "docs/reference/levels.png", dpi=100)


if __name__ == "__main__":
    main()
