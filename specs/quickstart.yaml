# A real small model on text that ships with Python: a minute or two on a CPU.
name: quickstart
models:
  - HuggingFaceTB/SmolLM2-135M
datasets:
  - pydoc
eval: {window: 256, max_tokens: 2048}
methods:
  - {method: woq, bits: [4, 6, 8], group_size: 64}
  - {method: comb, function: asinh, bits: 4}
