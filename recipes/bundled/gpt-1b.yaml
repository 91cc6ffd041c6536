# A dense decoder of 955M parameters: one pass over English, French and Arabic web text.
# `lmkiln plan --on 4xH100` estimates its time on machines that suit it.
name: gpt-1b
data:
  bos: true
  sources:
    - name: english
      hub: {path: HuggingFaceFW/fineweb, config: sample-10BT}
      max_documents: 3.6M
      min_chars: 20
      nfkc: true
      # collapse_whitespace: true
      # truncate: 4000
    - name: french
      hub: {path: allenai/c4, config: fr}
      max_documents: 1.2M
      min_chars: 20
      nfkc: true
    - name: arabic
      hub: {path: allenai/c4, config: ar}
      max_documents: 900k
      min_chars: 20
      nfkc: true
tokenizer: {kind: bpe, vocab_size: 32000, sample_bytes: 30M}
model:
  kind: gpt
  width: 1536
  layers: 24
  heads: 24
  ffn_width: 6144
  context: 1024
  tie_embeddings: true
  qk_norm: false
  init: plain
train:
  epochs: 1
  batch_size: 28
  optimizer: {kind: adamw, lr: 3e-4, weight_decay: 0.1}
  schedule: {kind: cosine, warmup: 500, floor: 0.1}
eval: {every: 2000, max_tokens: 3M}
checkpoint: {every: 2000}
