"""The compressed-tensors container, and the runtimes that load it."""
