"""A worker's loaded model and its caches, and one trial from load to measurement."""
