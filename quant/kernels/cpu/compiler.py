"""Turns a kernel into machine code with llvmlite, numba's LLVM, and keeps it on disk for later processes."""

import contextlib
import ctypes
import functools
import hashlib
import os
import uuid
from collections.abc import Callable

import llvmlite
import llvmlite.binding as llvm

from quant.hardware import cache_dir
from quant.kernels.cpu.decoders import Format
from quant.kernels.cpu.program import ENTRY, Arguments, build

_Signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(Arguments._fields))
_engines: list[llvm.ExecutionEngine] = []  # each owns the memory of a kernel's code
_CHECKSUM_BYTES = 32


@functools.cache
def has_avx2() -> bool:
    return llvm.get_process_triple().startswith("x86_64") and all(
        map(llvm.get_host_cpu_features().get, ("avx2", "fma"))
    )


@functools.cache
def kernel(format: Format, fused: bool) -> Callable[..., None]:
    """A function that takes the fields of `Arguments`, and releases the GIL while it runs."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # Without AVX2 the code is for the architecture's baseline, so that every processor of it runs the same.
    cpu, features = (
        (llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()) if format.avx2 else ("", "")
    )
    target = llvm.Target.from_triple(triple := llvm.get_process_triple())
    # A machine that has compiled holds about a megabyte, so the engine, which lives for good, gets another.
    machine = functools.partial(target.create_target_machine, cpu, features, opt=3, jit=True)
    source = str(build(format, fused))
    name = hashlib.sha256(repr([source, triple, cpu, features, llvmlite.__version__]).encode()).hexdigest()
    code = _cached(name[:32], lambda: _compile(source, machine()))
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    _engines.append(engine)
    return _Signature(engine.get_function_address(ENTRY))


def _compile(source: str, machine: llvm.TargetMachine) -> bytes:
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=3)
    tuning.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _cached(name: str, make: Callable[[], bytes]) -> bytes:
    """A damaged file is made again, since running it would crash. Without a cache each process compiles."""
    with contextlib.suppress(OSError):
        saved = (cache_dir() / "kernels" / name).read_bytes()
        if hashlib.sha256(saved[_CHECKSUM_BYTES:]).digest() == saved[:_CHECKSUM_BYTES]:
            return saved[_CHECKSUM_BYTES:]
    code = make()
    with contextlib.suppress(OSError):
        folder = cache_dir() / "kernels"
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".{uuid.uuid4().hex}"
        partial.write_bytes(hashlib.sha256(code).digest() + code)
        os.replace(partial, folder / name)
    return code
