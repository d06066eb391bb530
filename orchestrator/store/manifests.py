"""Reads and writes `runs/<run_id>.json`."""

import json
from pathlib import Path

from orchestrator.manifest import Manifest
from orchestrator.store.files import check_format, list_files, replace_file, report_damage, safe_name


def write_manifest(results: Path, manifest: Manifest) -> None:
    """Replaces the run's record, whole or not at all."""
    path = Path(results) / "runs" / f"{safe_name(manifest.run_id)}.json"
    replace_file(path, manifest.model_dump_json(indent=1).encode())


def read_manifests(results: Path) -> list[Manifest]:
    """Every run's record, oldest first. A damaged one is left out with a warning."""
    manifests = []
    for path in list_files(Path(results) / "runs", ".json"):
        try:
            record = json.loads(path.read_bytes())
            if isinstance(record, dict) and isinstance(record.get("format_version"), int):
                check_format(path, record["format_version"])
            manifests.append(Manifest.model_validate(record))
        except (OSError, ValueError) as error:
            report_damage(path, error)
    return sorted(manifests, key=lambda manifest: (manifest.started_at, manifest.run_id))
