"""A transformers model as llama.cpp sees it: its metadata, its tensors, their types and the file's size."""
