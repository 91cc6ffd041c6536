# A character model of 304M parameters, without attention.
# `lmkiln plan --on 4xA100` estimates its time on machines that suit it.
name: cognet-350m
data:
  sources:
    - {name: wikitext, hub: {path: Salesforce/wikitext, config: wikitext-103-raw-v1}}
    - {name: web, hub: {path: HuggingFaceFW/fineweb, config: sample-10BT}, max_documents: 200k}
    - {name: english, hub: {path: allenai/c4, config: en}, max_documents: 100k}
    - {name: french, hub: {path: allenai/c4, config: fr}, max_documents: 100k}
    - {name: code, hub: codeparrot/codeparrot-clean, text: content, max_documents: 20k}
    # - {name: mine, files: my-texts/, repeat: 10}
tokenizer: {kind: char, vocab_size: 136}
model:
  kind: cognet
  width: 1280
  layers: 10
  channels: 8
  channel_width: 160
  ffn_width: 2560
  key_width: 192
  memory_slots: [48, 96, 192]
  context: 512
train:
  steps: 100k
  batch_size: 32
  optimizer: {kind: adamw, lr: 1e-4, weight_decay: 0.1}
  schedule: {kind: cosine, warmup: 2000, floor: 0.1}
  length_warmup: {start: 128, increment: 64}
eval: {every: 2000}
checkpoint: {every: 2000}
compute: {strategy: fsdp, activation_checkpointing: true}
