"""A plain transformers checkpoint of the restored weights."""
