"""Sweeps that run every night against a pinned baseline."""
