# A Mixtral-style decoder of 497M parameters, 157M of them active, trained on conversations.
# `lmkiln plan --on 8xH100` estimates its time on machines that suit it.
name: coder-moe-small
task: sft
data:
  sources:
    - {name: chats, hub: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}}
tokenizer: {kind: bpe, vocab_size: 16000}
model:
  width: 768
  layers: 12
  heads: 12
  kv_heads: 4
  context: 8192
  norm_eps: 1e-5
  moe: {experts: 8, top_k: 2, expert_width: 2048, balance_weight: 0.001}
train:
  steps: 5000
  batch_size: 16
  optimizer: {kind: adamw, lr: 5e-4, weight_decay: 0.01}
  schedule: {kind: cosine, warmup: 100}
eval: {every: 500, prompts: ["Write a function that reverses a list."]}
