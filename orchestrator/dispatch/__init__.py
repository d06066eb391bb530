"""Handing tasks to workers, and seeing each to its end whatever dies."""
