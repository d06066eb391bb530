"""Turns a kernel into machine code with llvmlite, numba's LLVM, and keeps it on disk for later processes."""

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from quant.config import disk
from quant.config.hardware import cache_dir
from quant.formats.kernels.cpu.rows import ENTRY

_loading = threading.Lock()


@functools.cache
def has_avx2() -> bool:
    return llvm.get_process_triple().startswith("x86_64") and all(
        map(llvm.get_host_cpu_features().get, ("avx2", "fma"))
    )


def compiled(module: ir.Module, avx2: bool) -> Callable[..., None]:
    """Returns the module's `ENTRY` function, which releases the GIL and stays loaded until the process ends."""
    triple = llvm.get_process_triple()
    # Without AVX2, the code targets the architecture's baseline, so that all its processors run the same code.
    cpu, features = (llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()) if avx2 else ("", "")
    source = str(module)
    digest = hashlib.sha256(repr([source, triple, cpu, features, llvmlite.__version__]).encode()).hexdigest()
    symbol = f"{ENTRY}_{digest[:32]}"
    with _loading:
        if not _engine().get_function_address(symbol):
            code = _cached(symbol, lambda: _compile(source, symbol, _machine(cpu, features)))
            _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
            _engine().finalize_object()
        address = _engine().get_function_address(symbol)
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(module.get_global(ENTRY).args))(address)


def _machine(cpu: str = "", features: str = "") -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=3, jit=True)


@functools.cache
def _engine() -> llvm.ExecutionEngine:
    """Returns the engine that links the kernels and owns their memory.

    It compiles nothing itself, since its target machine would then hold on to a megabyte.
    """
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())


def _compile(source: str, symbol: str, machine: llvm.TargetMachine) -> bytes:
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.get_function(ENTRY).name = symbol
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(machine, tuning)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # llvmlite's own `close` finds an empty `_dispose` first, and would leak 200 kB for each kernel.
    llvm.NewPassManager._dispose(passes)
    passes.detach()
    return machine.emit_object(module)


def _cached(name: str, make: Callable[[], bytes]) -> bytes:
    """Returns machine code from the disk cache, or makes and saves it.

    A damaged file is made again, since running it would crash. If the cache is unusable, every process compiles.
    """
    if (code := disk.recall(path := cache_dir() / "kernels" / name)) is None:
        disk.keep(path, code := make())
    return code
