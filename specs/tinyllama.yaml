# TinyLlama-1.1B in float32.
name: tinyllama
models:
  - {name: tinyllama, path: tinyllama, dtype: float32}
datasets:
  - wikitext
methods:
  - {method: woq, bits: [4, 5, 6, 7, 8]}
  - {method: ao_woq, bits: [4, 8]}
  - method: comb
    function: all
    params: [nlr_t_lin]
    bits: [4, 5, 6, 7, 8]
resources: {timeout: 4h}
