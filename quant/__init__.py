"""One model on one device: quantize it, measure it, save it and load it."""
