"""The spec of a sweep."""

import os
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from orchestrator.methods import BASE
from orchestrator.spec.document import Document, read_document
from orchestrator.spec.gates import check_gate
from orchestrator.spec.grid import any_case, as_list, check_grid, expand_grid, grid_size, typed
from orchestrator.spec.paths import locate_task, spec_folder
from orchestrator.spec.problems import describe
from orchestrator.spec.sections import Resources, Search, Tolerances
from orchestrator.spec.selector import Selector, check_exclusion
from orchestrator.spec.sources import (
    MAX_LABEL,
    check_calibration,
    check_dataset,
    check_model,
    distinct_labels,
)
from quant.config import (
    CalibrationConfig,
    DatasetConfig,
    EvalConfig,
    Frozen,
    LayerSelection,
    MethodConfig,
    ModelConfig,
)
from quant.config.trial import canonical_json
from quant.errors import InputError

MAX_TRIALS = 100_000

_SECTIONS: dict[str, type[Frozen]] = {
    "eval": EvalConfig,
    "layers": LayerSelection,
    "tolerances": Tolerances,
    "resources": Resources,
    "search": Search,
}
_LISTS = ("models", "datasets", "methods", "exclude", "gates")


def read_named(path: Path) -> Document:
    """Reads a spec file without checking it. A sweep that has no name takes the file's."""
    document = read_document(path)
    if isinstance(document.data, dict) and document.data.get("name") is None:
        document.data["name"] = path.stem
    return document


class SweepSpec(Frozen):
    """Which models are quantized by which methods, and how they are scored. See docs/reference/spec.md."""

    name: str = Field(default="sweep", min_length=1, max_length=MAX_LABEL)
    """A file's spec is named after the file unless it says otherwise."""
    models: Annotated[
        tuple[Annotated[ModelConfig, BeforeValidator(check_model)], ...], AfterValidator(distinct_labels)
    ]
    datasets: Annotated[
        tuple[Annotated[DatasetConfig, BeforeValidator(check_dataset)], ...], AfterValidator(distinct_labels)
    ]
    eval: EvalConfig = EvalConfig()
    calibration: Annotated[CalibrationConfig, BeforeValidator(check_calibration)] | None = None
    methods: tuple[Annotated[dict[str, list[Any]], BeforeValidator(check_grid)], ...]
    exclude: tuple[Annotated[dict[str, list[Any]], BeforeValidator(check_exclusion)], ...] = ()
    layers: LayerSelection = LayerSelection()
    seed: int = Field(default=0, ge=0, le=2**32 - 1)
    tolerances: Tolerances = Tolerances()
    gates: tuple[Annotated[dict[str, Any], BeforeValidator(check_gate)], ...] = ()
    """Absolute limits, which `nightly` and `compare` hold trials to."""
    resources: Resources = Resources()
    search: Search | None = None

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a YAML or JSON spec. Its relative paths start at its own folder."""
        path = Path(path)
        return cls.from_document(read_named(path), str(path), path.absolute().parent)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        """Checks a spec that is built in Python. Its relative paths start at the current folder."""
        return cls.from_document(Document(dict(data)), "the spec", Path.cwd())

    @classmethod
    def from_document(cls, document: Document, source: str, folder: Path) -> Self:
        """Checks a spec whose relative paths start at `folder`. Its errors call it `source`."""
        if not isinstance(document.data, dict):
            raise InputError(f"{source}: a spec is a mapping with `models`, `datasets` and `methods`")
        try:
            return cls.model_validate(document.data, context={"folder": folder})
        except ValidationError as error:
            keys = {name: list(section.model_fields) for name, section in _SECTIONS.items()}
            keys[""] = list(cls.model_fields)
            raise InputError(describe(error, source, document, keys)) from None

    @model_validator(mode="before")
    @classmethod
    def _tidy_and_bound(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = {key: as_list(v) if key in _LISTS else v for key, v in data.items() if v is not None}
        data.pop("$schema", None)  # by which a JSON file names its schema to an editor
        # Counted before any list is multiplied out. One more for `base`.
        settings = 1 + sum(map(grid_size, data.get("methods", ())))
        trials = settings * max(1, len(data.get("models", ()))) * max(1, len(data.get("datasets", ())))
        if trials > MAX_TRIALS:
            count = f"{trials:,}" if trials < 10**18 else "more than 10^18"
            raise InputError(f"the lists multiply to {count} trials; a sweep holds at most {MAX_TRIALS:,}")
        return data

    @field_validator("eval", "resources", mode="before")
    @classmethod
    def _any_case(cls, section: Any, info: ValidationInfo) -> Any:
        if not isinstance(section, dict):
            return section
        fields = _SECTIONS[str(info.field_name)].model_fields
        section = {
            key: any_case(fields[key].annotation, v) if key in fields else v for key, v in section.items()
        }
        if isinstance(section.get("language"), str):
            section["language"] = section["language"].lower()
        return section

    @field_validator("eval", mode="before")
    @classmethod
    def _locate_tasks(cls, section: Any, info: ValidationInfo) -> Any:
        if isinstance(section, EvalConfig):
            section = section.changed()
        if not isinstance(section, dict):
            return section
        tasks = [locate_task(task, spec_folder(info)) for task in as_list(section.get("tasks") or [])]
        if section.get("task_limit") is not None and not tasks:
            raise InputError("task_limit caps the examples of `tasks`, and there are none")
        if isinstance(metadata := section.get("task_metadata"), dict):
            metadata = {
                k: list(map(typed, v)) if isinstance(v, list) else typed(v) for k, v in metadata.items()
            }
            section = section | {"task_metadata": metadata}
        return section | {"tasks": list(dict.fromkeys(tasks))}

    @field_validator("layers", mode="before")
    @classmethod
    def _one_pattern_or_many(cls, layers: Any) -> Any:
        if not isinstance(layers, dict):
            return layers
        return {key: as_list(value) for key, value in layers.items() if value is not None}

    @field_validator("search", mode="before")
    @classmethod
    def _on_or_off(cls, search: Any) -> Any:
        if isinstance(search, dict) and isinstance(search.get("runtime"), str):
            return search | {"runtime": search["runtime"].strip().lower()}
        if not isinstance(search, str | bool):
            return search
        return {"true": {}, "false": None}.get(str(search).lower(), search)

    def combinations(
        self, only: str | None = None
    ) -> Iterator[tuple[ModelConfig, DatasetConfig, MethodConfig]]:
        """Yields each model, dataset and method once, with `base` first, after applying `exclude` and `only`."""
        configs = [MethodConfig(method=BASE), *(one for grid in self.methods for one in expand_grid(grid))]
        methods = list({canonical_json(config.changed()): config for config in configs}.values())
        labels = {"model": [m.name for m in self.models], "dataset": [d.name for d in self.datasets]}
        wanted = Selector.parse(only, labels) if only else Selector({})
        excluded = [Selector(entry) for entry in self.exclude]
        for model, dataset, method in product(self.models, self.datasets, methods):
            trial = (model.name, dataset.name, method)
            if wanted.matches(*trial) and not any(selector.matches(*trial) for selector in excluded):
                yield model, dataset, method
