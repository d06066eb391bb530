# A small sweep to watch every night:
#
#   quantsweep nightly specs/nightly.yaml                    the first run becomes the baseline
#   quantsweep schedule add specs/nightly.yaml --at 02:00
#
# Name your own checkpoint's folder under `models`: whatever is there each night is what gets measured.
name: nightly
models:
  - HuggingFaceTB/SmolLM2-135M
datasets:
  - pydoc
eval: {window: 512, max_tokens: 4096}
methods:
  - {method: woq, bits: [4, 8]}
  - {method: ao_woq, bits: [4, 8]}
  - {method: comb, function: asinh, params: nlr, bits: 4}
tolerances:
  perplexity: 0.005   # 0.5% above the baseline's
  kl: 0.25            # and more than kl_noise
  memory: 0.05
  time: 0.2           # and only once a second measurement confirms it
gates:                # absolute limits, whatever the baseline
  - {bits: 8, max_kl: 0.02}
resources: {timeout: 30m}
