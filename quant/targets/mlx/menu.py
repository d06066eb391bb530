"""The candidates for mlx-lm."""

from itertools import product

from quant.targets.menu import Entry, Menu, Shapes
from quant.targets.mlx import GROUP_SIZES, USUAL_BITS, WIDTHS


class MlxMenu(Menu):
    usual_name = "mlx_lm.convert -q"

    def __init__(self, skeleton: Shapes, runtime: str, local: bool) -> None:
        self._size, self.weights = skeleton.smallest_bytes, skeleton.parameters
        self.smallest_bytes = 1000 * -(-self._size(self.filling(1000)) // 1000)
        self.largest_bytes = 1000 * -(-self._size(_uniform(WIDTHS[-1], GROUP_SIZES[0])) // 1000)
        self.usual = {"method": "mlx_convert", "bits": USUAL_BITS}
        if all(layer.columns % GROUP_SIZES[1] for layer in skeleton.layers):  # it would quantize no block
            self.usual = None
        self.usual_bytes = self._size(self.usual or _uniform(USUAL_BITS, GROUP_SIZES[0]))

    def filling(self, size: int) -> Entry:
        return {"method": "mlx", "target_mb": size // 1000 / 1000, "fold_scales": True}

    def within(self, budget: int) -> list[Entry]:
        """Where a model's layers are all about as sensitive, one width may do as well as a mix."""
        uniform = {self._size(entry := _uniform(*each)): entry for each in product(WIDTHS, GROUP_SIZES[::-1])}
        fitting = sorted(size for size in uniform if size <= budget)
        return [self.filling(budget), *(uniform[size] for size in fitting[-1:])]


def _uniform(bits: int, group_size: int) -> Entry:
    return {"method": "mlx", "bits": bits, "group_size": group_size, "fold_scales": True}
