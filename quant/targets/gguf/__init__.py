"""The GGUF container, the methods that fill it, and llama.cpp."""

import os
import shutil
from typing import Any

from quant.targets.base import WHOLE_FILE_SETTINGS, Conditions, ContainerInfo, Runtime

CACHE_TYPES = ("q8_0", "q4_0")
"""Every build of llama.cpp has kernels for these. Other types and pairs of types must be compiled in."""
CACHE_TYPE = "quantsweep_cache_type"
"""The attribute in which an attention module holds one of them."""


def llama_cpp_program(name: str) -> str | None:
    """Finds one of llama.cpp's programs in the folder that QUANTSWEEP_LLAMA_CPP names, or else on PATH."""
    return shutil.which(name, path=os.environ.get("QUANTSWEEP_LLAMA_CPP") or None)


def _support(model: Any) -> Conditions:
    """The type of the cache is not in the file, so the server must be told it."""
    for module in model.modules():
        if kind := vars(module).get(CACHE_TYPE):
            return Conditions(options=("--flash-attn on", f"--cache-type-k {kind}", f"--cache-type-v {kind}"))
    return Conditions()


_OWN = dict(
    implementation="quant.methods.gguf:Gguf",
    bits=(),
    settings=WHOLE_FILE_SETTINGS | {"type", "pure", "kv_cache"},
    caches=CACHE_TYPES,
    calibrated=True,
    fit_cost=lambda config: 3,
    random=True,
    check="quant.targets.gguf.description:check_exportable",
)
_PEER = dict(_OWN, settings=frozenset({"type", "pure"}), required={"type": "such as Q4_K_M"}, random=False)

LLAMA_CPP = Runtime(
    "llama.cpp",
    "llama.cpp",
    container="gguf",
    command=("llama-server", "-m"),
    menu="quant.targets.gguf.menu:GgufMenu",
    support=_support,
    memory="quant.targets.gguf.memory:foresee",
    timer=("llama-bench", "quant.targets.gguf.llama_cpp:time_file"),
)
GGUF = ContainerInfo(
    "gguf",
    "quant.targets.gguf.container:GgufFile",
    purpose=LLAMA_CPP.title,
    runtimes=(LLAMA_CPP,),
    example=("gguf", "type: [Q4_K_M, Q8_0]"),
    methods={
        "gguf": _OWN,
        "llama_quantize": dict(
            _PEER, implementation="quant.methods.llama_quantize:LlamaQuantize", program="llama-quantize"
        ),
        "imatrix": dict(_PEER, implementation="quant.methods.llama_quantize:Imatrix"),
    },
    origins={
        "llama_quantize": "The usual row is llama-quantize's work, with an importance matrix of the same "
        "calibration text.",
        "imatrix": "The usual row imitates llama-quantize with an importance matrix. Install llama.cpp for the "
        "real one.",
    },
    single_file=True,
    takes_gguf_template=True,
    find_program=llama_cpp_program,
)
