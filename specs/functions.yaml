# All 19 functions at 4 bits: the table of docs/reference/nonlinear.md.
name: functions
models: [distilbert/distilgpt2]
datasets: [pydoc]
eval: {window: 512, max_tokens: 2048}
methods:
  - {method: woq, bits: 4}
  - {method: comb, function: all, params: nlr, bits: 4}
