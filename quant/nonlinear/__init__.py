"""Non-linear quantization: the function pool, the recipes, and fitting."""
