"""The quantization methods: one file each, all under `contract.Method`."""
