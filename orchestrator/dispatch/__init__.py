"""Handing jobs to workers, and seeing each to its end whatever dies."""
