# Adapters over a four-bit `gpt-1b`. `model.path` names that run, its exported folder, or any causal model on the Hub.
# `lmkiln plan --on 1xL4` estimates its time on machines that suit it.
name: gpt-1b-qlora
data:
  bos: true
  sources:
    - {name: english, hub: {path: HuggingFaceFW/fineweb, config: sample-10BT}, max_documents: 3.6M, min_chars: 20, nfkc: true}
    - {name: french, hub: {path: allenai/c4, config: fr}, max_documents: 1.2M, min_chars: 20, nfkc: true}
    - {name: arabic, hub: {path: allenai/c4, config: ar}, max_documents: 900k, min_chars: 20, nfkc: true}
model:
  kind: pretrained
  path: gpt-1b
  context: 1024
  quantize: nf4
  lora: {rank: 64, alpha: 128, dropout: 0.05}
train:
  epochs: 1
  batch_size: 28
  optimizer: {kind: adamw8bit, paged: true, lr: 3e-4}
  schedule: {kind: cosine, warmup: 500, floor: 0.1}
eval: {every: 2000, max_tokens: 3M}
checkpoint: {every: 2000}
