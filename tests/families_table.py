"""Asks the product which families it writes for which runtime. Run as a module, it rewrites the manual's table."""

import pkgutil
import re
import tempfile
from pathlib import Path

from quant.config import ModelConfig
from quant.errors import QuantsweepError
from quant.models.loading import silence_libraries
from quant.models.sources import resolve_model
from quant.runtime.skeleton import Skeleton
from quant.targets import registry
from quant.targets.gguf.description import TEMPLATE
from quant.targets.gguf.template import use_template
from tests.converter import converted
from tests.families import FAMILIES, loaded, tiny_family

PAGE = Path(__file__).parents[1] / "docs/reference/families.md"
RUNTIMES = {"llama.cpp": "llama.cpp", "vLLM": "vllm", "SGLang": "sglang", "MLX": "mlx"}
_TABLE = re.compile(r"(^\|.*\n)+", re.MULTILINE)
# Servers' kernels need wider layers than the other tests' models have.
_WIDTHS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
_WIDTHS += ("intermediate_size_mlp", "shared_intermediate_size", "q_lora_rank", "kv_lora_rank")


def built(folder, family):
    settings = FAMILIES[family].settings
    wide = {key: 128 for key in _WIDTHS if key in settings} | {"hidden_size": 128}
    wide |= {"mamba_n_heads": 8} if "mamba_n_heads" in settings else {}
    wide |= {"num_attention_heads": 8} if family == "Phi-4-mini" else {}  # its RoPE is for heads of 16
    return tiny_family(Path(folder, family.replace(" ", "-")), family, **wide)


def takes(folder, runtime):
    """Whether `auto` has a menu of candidates for the model. That is where it refuses one."""
    try:
        skeleton = Skeleton(resolve_model(ModelConfig(name="tiny", path=str(folder))), "cpu")
        pkgutil.resolve_name(registry.RUNTIMES[runtime].menu)(skeleton, runtime, False)
    except QuantsweepError:
        return False
    return True


def takes_template(folder, template):
    """Whether the converter wrote a template that is accepted, and that llama.cpp runs as transformers does."""
    try:
        source = resolve_model(ModelConfig(name="tiny", path=str(folder), gguf_template=str(template)))
        use_template(model := loaded(folder), source, lambda: model)
        return "within a KL" in getattr(model, TEMPLATE).check_predictions(lambda: model)
    except QuantsweepError as error:
        print(folder.name, error)
        return False


def asked(folder):
    """Each family's cells."""
    silence_libraries()
    folders = {family: built(folder, family) for family in FAMILIES}
    table = {
        family: ["yes" if takes(model, runtime) else "no" for runtime in RUNTIMES.values()]
        for family, model in folders.items()
    }
    refused = [family for family, cells in table.items() if cells[0] == "no"]
    templates = converted({folders[family]: [] for family in refused})
    for family in refused:
        if takes_template(folders[family], templates[folders[family]]):
            table[family][0] = "by template"
    return table


def printed():
    rows = [
        [cell.strip() for cell in line.split("|")[1:-1]]
        for line in _TABLE.search(PAGE.read_text())[0].splitlines()
    ]
    assert rows[0] == ["family", *RUNTIMES]
    return {family: cells for family, *cells in rows[2:]}


def main():
    with tempfile.TemporaryDirectory() as folder:
        rows = [["family", *RUNTIMES], ["---"] * (1 + len(RUNTIMES))]
        rows += [[family, *cells] for family, cells in asked(folder).items()]
    PAGE.write_text(
        _TABLE.sub("".join(f"| {' | '.join(row)} |\n" for row in rows), PAGE.read_text(), count=1)
    )


if __name__ == "__main__":
    main()
