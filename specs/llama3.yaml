# Llama-3-8B in float32: needs a GPU of 40 GB or more, and HF_TOKEN for the gated model.
name: llama3
models:
  - {name: llama3, path: llama3, dtype: float32}
datasets:
  - wikitext
methods:
  - {method: woq, bits: [4, 5, 6, 7, 8]}
  - {method: ao_woq, bits: [4, 8]}
  - method: comb
    function: all
    params: [norm_nlr, rnd_naive_t]
    bits: [4, 5, 6, 7, 8]
resources: {timeout: 4h}
