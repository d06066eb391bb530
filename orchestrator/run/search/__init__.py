"""Racing the candidates of a sweep on validation text, so that only the finalists are scored in full."""
