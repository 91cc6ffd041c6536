"""The registered model's code. MLflow copies this file into the model, which must load without lmkiln installed."""

import json
from importlib import import_module
from pathlib import Path
from typing import Any

import mlflow.models
import mlflow.pyfunc


def _load_adapters(folder: str, base: str, config: dict[str, Any], options: dict[str, Any]) -> Any:
    """Return peft's model of the adapters over their base, which is held as it was in training."""
    import peft
    import torch
    import transformers

    if config["quantize"]:
        options["dtype"] = torch.float32
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        )
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(base, **options)
    for module in model.modules():  # bitsandbytes would repack the weights for a CPU kernel that rounds more
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    if config["vocab_size"] > model.get_input_embeddings().num_embeddings:  # the adapters hold the new tokens' rows
        model.resize_token_embeddings(config["vocab_size"], mean_resizing=False)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return peft.PeftModel.from_pretrained(model, folder)


class TextGenerator(mlflow.pyfunc.PythonModel):  # type: ignore[name-defined,misc]
    """An MLflow pyfunc model that maps prompts to their continuations, replies or translations."""

    def load_context(self, context: Any) -> None:
        """Load the export with transformers or, for an architecture that it lacks, with the bundled copy of lmkiln."""
        import torch  # only here, since registering the model runs this file too
        import transformers

        folder = context.artifacts["export"]
        metadata = json.loads(Path(folder, "manifest.json").read_bytes())
        self.task = metadata["task"]
        self.context_length = metadata["model"]["context"]
        self.start_token = metadata["start_token"]
        self.native_model: Any = None
        if metadata["architecture"] == "lmkiln":
            self.native_model = import_module("lmkiln").load(folder)
            return
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        dtype = "auto" if torch.cuda.is_available() else torch.float32  # half precision is slow on most CPUs
        device = "cuda" if torch.cuda.is_available() else "cpu"
        if "base" in context.artifacts:
            options = {"dtype": dtype, "device_map": {"": device}}
            self.model: Any = _load_adapters(folder, context.artifacts["base"], metadata["model"], options)
        else:
            model = getattr(transformers, metadata["architecture"]).from_pretrained(folder, dtype=dtype)
            self.model = model.to(device)

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # MLflow would enforce hints
        """Return a text for each prompt of a list, or of a DataFrame's first column. `params` steer the sampling."""
        prompts = model_input.iloc[:, 0] if hasattr(model_input, "iloc") else model_input
        respond = self.native_model.generate if self.native_model else self._respond
        return [respond(str(prompt), **params or {}) for prompt in prompts]

    def _respond(self, prompt: str, **params: Any) -> str:
        """Return the transformers model's response to one prompt."""
        if self.task == "translation":
            return self._translate(prompt)
        if self.task in ("sft", "dpo"):
            turns = [{"role": "user", "content": prompt}]
            ids = self.tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
        else:
            ids = self.tokenizer(prompt)["input_ids"] or [self.start_token]
        # A long prompt loses its start, to leave up to half of the context for new tokens.
        max_prompt = self.context_length - min(params["max_new_tokens"], self.context_length // 2)
        ids = ids[-max_prompt:]
        params["max_new_tokens"] = min(params["max_new_tokens"], self.context_length - len(ids))
        greedy = params["temperature"] == 0
        if greedy:
            params = {key: params[key] for key in ("max_new_tokens", "repetition_penalty")}
        tokens = self._as_batch(ids)
        output = self.model.generate(
            input_ids=tokens, attention_mask=tokens.new_ones(1, len(ids)), do_sample=not greedy, **params
        )
        # Some decoders drop a text's first space, so decode prompt and output together, and cut off the prompt.
        full_text = self.tokenizer.decode(output[0], skip_special_tokens=True)
        prompt_text = self.tokenizer.decode(ids, skip_special_tokens=True)
        return str(full_text[len(prompt_text) :])

    def _translate(self, text: str) -> str:
        """Return the text's translation. One that is longer than the context is translated chunk by chunk."""
        ids = self.tokenizer(text.strip(), add_special_tokens=False)["input_ids"]
        translations = []
        for offset in range(0, len(ids), self.context_length):
            chunk = [*ids[offset : offset + self.context_length], self.tokenizer.eos_token_id]
            output = self.model.generate(self._as_batch(chunk))
            translations.append(self.tokenizer.decode(output[0], skip_special_tokens=True))
        return " ".join(translations).strip()

    def _as_batch(self, ids: list[int]) -> Any:
        """Return the ids as a tensor (1, T) on the model's device."""
        import torch

        return torch.tensor([ids], device=self.model.device)


mlflow.models.set_model(TextGenerator())
