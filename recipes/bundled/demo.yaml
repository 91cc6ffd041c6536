# What `lmkiln demo` runs. It writes the two files, from the Python standard library.
name: demo
data:
  sources:
    - {name: source, files: source.jsonl, weight: 0.7}
    - {name: topics, files: topics.jsonl, weight: 0.3, language: en}
tokenizer: {kind: bpe, vocab_size: 2048}
model: {kind: gpt, width: 128, layers: 4, context: 128}
train: {steps: 450, batch_size: 16}
eval:
  every: 150
  max_tokens: 40k
  prompts: ["def ", "A class definition"]
checkpoint: {every: 150}
