"""Checks that the nodes and their GPUs can run a sweep, and reports what it finds."""
