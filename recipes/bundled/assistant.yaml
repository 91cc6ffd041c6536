# From web text to a model that you can talk to, on one node of eight GPUs. `lmkiln plan --on 8xH100` estimates its time.
# The runs are assistant, assistant.chat and assistant.polite. Then: lmkiln chat assistant.polite
name: assistant
data:
  decontaminate: &benchmarks [arc_easy, hellaswag, lambada, piqa]
  sources:
    - name: web
      hub: {path: HuggingFaceFW/fineweb-edu, config: sample-10BT}
tokenizer: {vocab_size: 32768, sample_bytes: 500M}
model: {width: 1280, layers: 20, heads: 10, context: 2048, mask_documents: true}
train: {tokens: 10B, batch_size: 256}
eval: {every: 1000, benchmarks: *benchmarks}
checkpoint: {every: 1000}
then:
  - name: chat
    task: sft
    data:
      decontaminate: *benchmarks
      sources:
        - name: chats
          hub: {path: HuggingFaceTB/smol-smoltalk}
    train: {epochs: 1, batch_size: 128}
    eval: {every: 500, benchmarks: *benchmarks, prompts: ["Why is the sky blue?"]}
  - name: polite
    task: dpo
    data:
      sources:
        - name: pairs
          hub: {path: trl-lib/ultrafeedback_binarized}
    train: {epochs: 1, batch_size: 128, sft_weight: 0.2, optimizer: {lr: 2e-6}}
    eval: {every: 100, benchmarks: *benchmarks, prompts: ["Why is the sky blue?"]}
