"""The steps that methods share. Each is a function of the method and its `Work`; `quant.runtime.pipeline` orders them."""
