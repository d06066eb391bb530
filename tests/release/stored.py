"""What a release left in its folder of fixtures."""

import json
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.llama_cpp import read_back
from quant.config.hardware import cpu_name, library_versions
from quant.config.trial import Trial
from quantsweep import load_quantized


class Stored:
    def __init__(self, name):
        self.folder = Path(__file__).parent / name
        self.origin = json.loads((self.folder / "origin.json").read_text())
        files = sorted(self.folder.glob("sweep/results/trials/*"))
        self.rows = [row for path in files for row in pq.read_table(path).to_pylist()]
        self.same_arithmetic = (self.origin["cpu"], self.origin["libraries"]) == (
            [cpu_name(), torch.backends.cpu.get_cpu_capability()],
            library_versions(),
        )

    def relocated(self, folder):
        """Copies the sweep as if the release had run it in this folder, on this CPU and with these libraries."""
        shutil.copytree(self.folder / "sweep", folder, dirs_exist_ok=True)
        changes = {self.origin["folder"]: str(folder), self.origin["device_name"]: cpu_name()}
        changes |= {self.origin["libraries"][name]: version for name, version in library_versions().items()}
        for row in self.rows:  # a key hashes the device's name
            changes[row["trial_key"]] = Trial.model_validate_json(row["settings"]).trial_key(cpu_name())

        def moved(text):
            for old, new in changes.items():  # only where a value starts, so that no number is touched
                text = new if text == old else text.replace(f'"{old}', json.dumps(new)[:-1])
            return text

        for path in folder.glob("results/*/*.json*"):
            path.write_text(moved(path.read_text()))
        for path in folder.glob("auto-*.yaml"):
            path.write_text(path.read_text().replace(self.origin["folder"], str(folder)))
        for path in folder.glob("results/trials/*"):
            table = pq.read_table(path)
            rows = [
                {name: moved(value) if isinstance(value, str) else value for name, value in row.items()}
                for row in table.to_pylist()
            ]
            pq.write_table(pa.Table.from_pylist(rows, table.schema), path)
        return folder


def exported_model(folder, original):
    files = list(folder.glob("*.gguf"))
    return read_back(files[0], str(original)) if files else load_quantized(folder, kernel="plain")


@torch.no_grad()
def some_logits(model, ids):
    """Few enough to be kept for every row."""
    return model(ids).logits[:, 3::4, ::8].float().contiguous()


def keys_of(schema, node=None, path=""):
    """Every key that a JSON Schema allows, as `section.key`."""
    node = schema if node is None else node
    if not isinstance(node, dict):
        return set()
    if "$ref" in node:
        _, section, name = node["$ref"].split("/")
        return keys_of(schema, schema[section][name], path)
    found = set()
    for key, below in node.get("properties", {}).items():
        found |= {path + key, *keys_of(schema, below, f"{path}{key}.")}
    choices = [choice for kind in ("anyOf", "oneOf", "allOf") for choice in node.get(kind, ())]
    for below in filter(None, [*choices, *map(node.get, ("items", "then", "else"))]):
        found |= keys_of(schema, below, path)
    return found
