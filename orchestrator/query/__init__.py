"""Answers questions from stored rows: what each table holds, what to ship, and what changed between runs."""
