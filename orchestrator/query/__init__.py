"""Answers from stored rows: what stands in each table, what to ship, and what changed between runs."""
