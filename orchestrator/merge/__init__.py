"""Joins results folders."""

from orchestrator.merge.folders import merge_results

__all__ = ["merge_results"]
