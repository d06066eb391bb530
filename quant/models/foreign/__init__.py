"""Checkpoints that were quantized elsewhere: finding them, reading them, and checking whose they are."""
