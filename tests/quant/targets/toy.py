"""A container, its runtime and its method, as a new folder of quant/targets would hold them."""

from dataclasses import dataclass

from safetensors.torch import save_file

from quant.errors import UnsupportedError
from quant.formats.base import Format
from quant.methods.codebook import CodebookMethod
from quant.models.modules import quantized_modules
from quant.targets.container import Container, code_block
from quant.targets.menu import Menu
from quant.targets.safetensors_file import safetensors_bytes


@dataclass(frozen=True)
class Affine(Format):
    def codebook(self):
        return range(2**self.bits)


class Toy(CodebookMethod):
    def formats(self, layer, bits):
        return [Affine(bits, 32, has_offset=True)]

    def file_bytes(self, weights):
        parts = _parts({layer.path: stored for layer, stored in weights.items()})
        return safetensors_bytes({name: (part.dtype, tuple(part.shape)) for name, part in parts.items()})


def _parts(weights):
    return {
        f"{path}.{name}": part for path, stored in weights.items() for name, part in stored.named_buffers()
    }


class ToyFolder(Container):
    note, runner = "It is a toy.", "Toy server"

    def write(self, model, folder, trial):
        weights = {path: module.stored for path, module in quantized_modules(model).items()}
        save_file(_parts(weights), folder / "model.safetensors")
        model.config.save_pretrained(folder)

    def usage(self, model, folder):
        return [code_block("sh", "toy-serve .")]

    def run(self, path, expected, trust):
        raise UnsupportedError("it is not installed")


class ToyMenu(Menu):
    usual, usual_name = {"method": "toy", "bits": 4}, "4 bits"

    def __init__(self, skeleton, runtime, local):
        self.weights = sum(layer.rows * layer.columns for layer in skeleton.layers)
        self.sizes = {
            bits: Toy.file_bytes(None, skeleton.blank({"method": "toy", "bits": bits}).weights)
            for bits in (3, 4, 5)
        }
        self.smallest_bytes, self.usual_bytes, self.largest_bytes = self.sizes.values()

    def filling(self, size):
        return self.within(size)[-1]

    def within(self, budget):
        fitting = [bits for bits, size in self.sizes.items() if size <= budget]
        return [{"method": "toy", "bits": bits, "rounding": "gptq"} for bits in fitting]
