# Word error rate of whisper-small on the first 200 clips of LibriSpeech test-clean.
name: whisper
models:
  - {name: whisper, path: whisper, dtype: float32}
datasets:
  - librispeech
eval: {max_samples: 200}
methods:
  - {method: woq, bits: [4, 5, 6, 7, 8]}
  - {method: ao_woq, bits: [4, 8]}
  - method: comb
    function: all
    params: [nlr]
    bits: [4, 5, 6, 7, 8]
