# A real small model on text that ships with Python: a few minutes on two cores.
name: quickstart
models:
  - HuggingFaceTB/SmolLM2-135M
datasets:
  - pydoc
eval: {window: 512, max_tokens: 4096}
methods:
  - {method: woq, bits: [4, 6, 8]}
  - {method: ao_woq, bits: [4, 8]}
  - {method: comb, function: asinh, params: nlr, bits: [4, 6]}
