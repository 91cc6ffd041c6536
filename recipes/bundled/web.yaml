# From a crawl to a model of 162M parameters. Put WARC files in crawl/, and a few hundred good documents in good/.
# `lmkiln plan --on 8xH100` estimates its time on machines that suit it.
name: web
data:
  dedup: near
  decontaminate: [lambada, hellaswag, arc_easy]
  sources:
    - name: crawl
      files: crawl/
      extractor: fast
      where: ["url not contains ['/tag/', '/login', '/search?']"]
      redact: [email, ip, phone]
      language: en
      quality: true
      repetition: true
      line_rules: [c4, fineweb]
      boilerplate: true
      classifier: {like: good/, keep: 0.3}
tokenizer: {vocab_size: 32000}
model: {kind: gpt, width: 768, layers: 12, heads: 12, context: 1024}
train: {epochs: 1, batch_size: 128}
eval:
  benchmarks: [lambada, hellaswag, arc_easy]
