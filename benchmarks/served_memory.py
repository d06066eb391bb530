"""The memory that `auto --fit` foresees, against what llama-server reports as it loads a file.

Each model gets just the memory that its Q4_K_M file needs with a 16-bit cache and a tenth more. The server is started
with the printed flags, for each type of cache. Sizes do not depend on the weights, so the files are blank.
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from benchmarks.llama_server import reported_bytes
from quant.config import ModelConfig
from quant.models.sources import resolve_model
from quant.runtime.skeleton import Skeleton
from quant.targets.gguf.description import GgufModel, description_of
from quant.targets.gguf.memory import memory_of

CONTEXTS = {
    "HuggingFaceTB/SmolLM2-135M": [2048, 8192],
    "HuggingFaceTB/SmolLM2-360M": [2048, 8192],
    "distilbert/distilgpt2": [512, 1024],
}
TARGET = 1.05


def write_blank(description: GgufModel, path: Path) -> None:
    """A Q4_K_M file of zeros, which takes no room on the disk."""
    types, _ = description.mix("Q4_K_M")
    writer = gguf.GGUFWriter(path, description.layout.architecture)
    writer.kv_data[0] = dict(description.metadata)
    for name, constant in description.constants.items():
        writer.add_tensor_info(name, constant.shape, constant.dtype, constant.nbytes)
    for tensor, name in zip(description.tensors, description.stored_types(types), strict=True):
        kind = gguf.GGMLQuantizationType[name]
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype("float32"), tensor.nbytes(name), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    os.truncate(path, description.size(types))


def compare(description: GgufModel, path: Path, context: int, caches: list[str]) -> Iterator[dict[str, Any]]:
    """The figures for each of these types of cache that the model can have."""
    size = path.stat().st_size
    limit = round(1.1 * (size + memory_of(description, context).caches["none"]))
    memory = memory_of(description, context, limit)
    for cache in (each for each in caches if each in memory.caches):
        flags = [] if cache == "none" else ["--cache-type-k", cache, "--cache-type-v", cache]
        reported = reported_bytes(["-m", path, *" ".join(memory.options).split(), *flags])
        yield {
            "context": context,
            "kv_cache": cache,
            "foreseen_mb": memory.total(size, cache) / 1e6,
            "reported_mb": sum(reported.values()) / 1e6,
            "ratio": memory.total(size, cache) / sum(reported.values()),
            "foreseen_cache_mb": memory.caches[cache] / 1e6,
            "reported_cache_mb": (reported.get("KV", 0) + reported.get("RS", 0)) / 1e6,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", nargs="+", default=list(CONTEXTS))
    parser.add_argument("--context", nargs="+", type=int, help="The default models have their own.")
    parser.add_argument("--kv-cache", nargs="+", default=["none", "q8_0", "q4_0"])
    options, ratios = parser.parse_args(), []
    for model in options.model:
        skeleton = Skeleton(resolve_model(ModelConfig(name=Path(model).name, path=model)), "cpu")
        with tempfile.TemporaryDirectory() as scratch:
            write_blank(description := description_of(skeleton.model), path := Path(scratch, "blank.gguf"))
            for context in options.context or CONTEXTS.get(model, [2048, 8192]):
                for found in compare(description, path, context, options.kv_cache):
                    ratios.append(found["ratio"])
                    print(json.dumps({"model": model, **found}), flush=True)
    if not 1 <= min(ratios) <= max(ratios) <= TARGET:
        raise SystemExit(
            f"the ratios run from {min(ratios):.3f} to {max(ratios):.3f}, and not from 1 to {TARGET}"
        )


if __name__ == "__main__":
    main()
