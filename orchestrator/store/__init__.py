"""The results, in a folder or a bucket: rows in Parquet, and one manifest for each run."""

from orchestrator.store.files import StoreError
from orchestrator.store.frame import load_results
from orchestrator.store.manifest import read_manifests, write_manifest
from orchestrator.store.reader import read_rows
from orchestrator.store.writer import RunWriter

__all__ = ["RunWriter", "StoreError", "load_results", "read_manifests", "read_rows", "write_manifest"]
