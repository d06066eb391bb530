"""Imports tables with the twelve columns into the store, beside the rows that were measured here."""

from orchestrator.importer.rows import Imported, import_tables

__all__ = ["Imported", "import_tables"]
