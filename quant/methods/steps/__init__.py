"""The steps that methods share. `quant.runtime.pipeline` puts them in order."""
