"""Chooses the scale and the other parameters of each group."""
