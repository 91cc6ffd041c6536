# A Mixtral-style decoder of 8.0M parameters, 4.8M of them active, trained on conversations.
# `lmkiln plan --on 1xL4` estimates its time on machines that suit it.
name: coder-moe-tiny
task: sft
data:
  sources:
    - {name: chats, hub: {path: HuggingFaceH4/ultrachat_200k, split: train_sft}}
tokenizer: {kind: bpe, vocab_size: 2000}
model:
  width: 256
  layers: 4
  heads: 8
  kv_heads: 2
  context: 512
  qk_norm: false
  norm_eps: 1e-5
  moe: {experts: 4, top_k: 2, expert_width: 512, balance_weight: 0.001}
train:
  steps: 5000
  batch_size: 16
  optimizer: {kind: adamw, lr: 5e-4, weight_decay: 0.01}
  schedule: {kind: cosine, warmup: 100}
eval: {every: 500, prompts: ["Write a function that reverses a list."]}
