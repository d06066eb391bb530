"""Measurements of speed and memory. `python -m benchmarks` reruns them."""
