# Phi-2 in float32: needs a GPU of 16 GB or more.
name: phi
models:
  - {name: phi, path: phi, dtype: float32}
datasets:
  - wikitext
methods:
  - {method: woq, bits: [4, 5, 6, 7, 8]}
  - {method: ao_woq, bits: [4, 8]}
  - method: comb
    function: all
    params: [nlr, ones_naive]
    bits: [4, 5, 6, 7, 8]
resources: {timeout: 4h}
