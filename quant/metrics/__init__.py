"""Measurements of quality, time and memory."""
