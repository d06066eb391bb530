"""Compiles a launch for a GPU that need not be present, and counts what its machine code does."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from quant.formats.kernels.gpu import Call

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")


@dataclass(frozen=True)
class Assembly:
    """The names of a kernel's instructions, and its resources."""

    instructions: list[str]
    loop: list[str]
    """The instructions of its innermost loop, or all of them if it has no loop."""
    registers: int
    spilled_bytes: int

    def count(self, *prefixes: str) -> int:
        """Counts the loop's instructions that start with any of these prefixes."""
        return sum(name.startswith(prefixes) for name in self.loop)


class _Driver:
    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_device(self) -> str:
        return f"sm_{self.capability}"

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)


def assemble(call: Call, capability: int) -> Assembly:
    """Compiles the launch for a compute capability such as 90. Its tensors may be on any device."""
    with mock.patch.object(triton.runtime.driver, "_active", _Driver(capability)):
        compiled = call.kernel.warmup(*call.arguments, grid=call.grid, num_warps=call.warps)
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "kernel.cubin")).write_bytes(compiled.asm["cubin"])
        text = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-sass", "-res-usage", file],
            text=True,
            stderr=subprocess.DEVNULL,
        )
    code = [(int(at, 16), name, rest) for at, name, rest in _INSTRUCTION.findall(text) if name != "NOP"]
    jumps = [(int(rest.split()[-1], 16), at) for at, name, rest in code if name.startswith("BRA")]
    loops = [range(target, at + 1) for target, at in jumps if target < at]
    shortest = min(loops, key=len, default=range(code[-1][0] + 1))
    used = dict(re.findall(r"\b(REG|STACK):(\d+)", text))
    return Assembly(
        [name for _, name, _ in code],
        [name for at, name, _ in code if at in shortest],
        int(used["REG"]),
        int(used["STACK"]),
    )
