# A shallow, wide encoder-decoder for a small parallel corpus. Point it at your own aligned files.
# `lmkiln plan --on 1xL4` estimates its time on machines that suit it.
name: nmt-low-resource
task: translation
data:
  reverse: false
  sources:
    - {name: train, source: train.src, target: train.tgt}  # add `join_bpe: true` for text that is split with @@
    - {name: valid, source: valid.src, target: valid.tgt, split: validation}
    - {name: test, source: test.src, target: test.tgt, split: test}
tokenizer: {kind: bpe, vocab_size: 4000}
model: {kind: seq2seq, width: 512, layers: 3, heads: 1, ffn_width: 256, dropout: 0.1, context: 200}
train:
  epochs: 20
  batch_tokens: 4096
  label_smoothing: 0.1
  optimizer: {kind: adamw, betas: [0.9, 0.98], eps: 1e-9, weight_decay: 0}
  schedule: {kind: noam, warmup: 400}
eval: {beam: 4}
