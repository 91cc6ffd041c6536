# German to English on Multi30k (Elliott and others, 2016), from its raw text in the folder `multi30k`.
name: multi30k
task: translation
data:
  reverse: false
  sources:
    - {name: train, source: multi30k/train.de, target: multi30k/train.en}
    - {name: valid, source: multi30k/val.de, target: multi30k/val.en, split: validation}
    - {name: test, source: multi30k/test2016.de, target: multi30k/test2016.en, split: test}
train: {epochs: 17, batch_tokens: 4096, optimizer: {lr: 0.02}}
eval: {every: 550}
checkpoint: {average: 1}
