"""TRL's side of `assistant.py dpo`: `assistant_peer.py BASE`, in the folder that holds the pairs.

It has the settings that are fastest on CPU: no activation is recomputed, and the reference is scored once.
"""

import json
import sys

import datasets
import peft
import transformers
import trl

trl.DPOTrainer._send_telemetry = lambda self: None
config = trl.DPOConfig(
    "trl",
    use_cpu=True,
    bf16=False,
    gradient_checkpointing=False,
    precompute_ref_log_probs=True,
    num_train_epochs=3,
    per_device_train_batch_size=8,
    learning_rate=1e-4,
    max_length=256,
    report_to=[],
    disable_tqdm=True,
)
pairs = {split: datasets.Dataset.from_json(f"{split}.jsonl", cache_dir="trl") for split in ("train", "validation")}
trainer = trl.DPOTrainer(
    transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype="float32"),
    args=config,
    train_dataset=pairs["train"],
    eval_dataset=pairs["validation"],
    peft_config=peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM"),
)
steps = trainer.train().global_step
trainer.evaluate()
print(json.dumps({"steps": steps, "accuracy": trainer.state.log_history[-1]["eval_rewards/accuracies"]}))
