# A sparse decoder of 150M parameters, 99M of them active. The tokenizer is gated: accept its terms, and set HF_TOKEN.
# `lmkiln plan --on 1xH100` estimates its time on machines that suit it.
name: german-moe
data:
  sources:
    - {name: wikipedia, hub: jonas-is-coding/german-wikipedia-articles, text: content, weight: 64}
    - {name: subtitles, hub: arnomatic/german-opus-subtitles, eos: false, weight: 24}
    - {name: books, hub: arnomatic/merged_all, eos: false, weight: 12}
tokenizer: {kind: pretrained, path: meta-llama/Llama-3.2-1B}
model:
  vocab_size: 128256
  width: 512
  layers: 8
  heads: 8
  context: 2048
  tie_embeddings: true
  dropout: 0.1
  norm: layer
  norm_eps: 1e-5
  qk_norm: false
  activation: gelu
  init: fan_in
  moe: {experts: 8, top_k: 2, every: 2, noisy: true, capacity: 1.25, balance_weight: 0.01, z_weight: 0.001, over_layers: sum}
train:
  steps: 200k
  batch_size: 32
  optimizer: {kind: adamw, lr: 6e-4, weight_decay: 0.1}
  schedule: {kind: cosine, warmup: 2000}
eval:
  every: 1000
  prompts: ["Gestern bin ich", "Die Hauptstadt von", "Es war einmal"]
  sampling: {max_new_tokens: 500, temperature: 0.7, top_p: 0.7, top_k: 50, repetition_penalty: 1.4}
checkpoint: {every: 1000, keep: 10}
compute: {activation_checkpointing: true}
