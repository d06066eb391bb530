"""The candidates for llama.cpp."""

from quant.config.gguf_types import BLOCK_TYPES, GRID_MIXES, MIX_NAMES, canonical_mix
from quant.targets.gguf import llama_cpp_program
from quant.targets.gguf.description import description_of
from quant.targets.menu import Entry, Menu, Shapes

_MIXES = 12  # how many of llama.cpp's own mixes compete, from the largest that fits down


class GgufMenu(Menu):
    usual_name = "Q4_K_M"

    def __init__(self, skeleton: Shapes, runtime: str, local: bool) -> None:
        self._description, self.weights = description_of(skeleton.model), skeleton.parameters
        peer = "llama_quantize" if local and llama_cpp_program("llama-quantize") else "imatrix"
        self.usual = {"method": peer, "type": self.usual_name}
        self.usual_bytes, _ = self._mix(self.usual_name)
        self._skeleton = skeleton
        self.smallest_bytes = 1000 * -(-skeleton.smallest_bytes(self.filling(1000)) // 1000)
        self.largest_bytes = max(self.smallest_bytes, self._mix("Q8_0")[0])

    def filling(self, size: int) -> Entry:
        return {"method": "gguf", "target_mb": size // 1000 / 1000, "fold_scales": True}

    def within(self, budget: int) -> list[Entry]:
        names = dict.fromkeys([self.usual_name, *map(canonical_mix, MIX_NAMES)])
        mixes: list[Entry] = [{"type": name} for name in names]
        mixes += [{"type": name, "pure": True} for name in (*BLOCK_TYPES, "IQ2_M")]
        if not self._takes_grids(budget):
            mixes = [mix for mix in mixes if mix["type"] not in GRID_MIXES]
        distinct: dict[tuple[int, tuple[str, ...]], Entry] = {}
        for mix in mixes:  # where a width makes types fall back, several names give the same file
            distinct.setdefault(self._mix(canonical_mix(mix["type"]), "pure" in mix), mix)
        fitting = sorted((key for key in distinct if key[0] <= budget), reverse=True)[:_MIXES]
        return [
            self.filling(budget),
            *({"method": "gguf", **distinct[key], "fold_scales": True} for key in fitting),
        ]

    def _takes_grids(self, budget: int) -> bool:
        """Whether `target_mb` has the types of 1 to 3 bits to choose from at this size, and so smaller files."""
        scalar = self._skeleton.smallest_bytes({"method": "gguf", "type": "Q8_0"})
        return self._skeleton.smallest_bytes(self.filling(budget)) < scalar

    def _mix(self, name: str, pure: bool = False) -> tuple[int, tuple[str, ...]]:
        """The bytes of a mix's file, and the type of each of its matrices."""
        types, _ = self._description.mix(name, pure)
        return self._description.size(types), tuple(types.values())
