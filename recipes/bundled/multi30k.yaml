# German to English on Multi30k (Elliott and others, 2016), from its raw text in the folder `multi30k`.
# `lmkiln plan --on 1xL4` estimates its time on machines that suit it.
name: multi30k
task: translation
data:
  reverse: false
  sources:
    - {name: train, source: multi30k/train.de, target: multi30k/train.en}
    - {name: valid, source: multi30k/val.de, target: multi30k/val.en, split: validation}
    - {name: test, source: multi30k/test2016.de, target: multi30k/test2016.en, split: test}
tokenizer: {vocab_size: 8192}
model: {kind: seq2seq, dropout: 0.2, embedding_dropout: 0}
train: {epochs: 15, batch_tokens: 4096, label_smoothing: 0.2, optimizer: {lr: 0.02}}
eval: {every: 600, beam: 8}
checkpoint: {average: 1}
