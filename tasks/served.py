"""The registered model's code. MLflow copies this file into the model, so it must not import lmkiln."""

from typing import Any

import mlflow.models
import mlflow.pyfunc
import torch
import transformers


class TextGenerator(mlflow.pyfunc.PythonModel):  # type: ignore[name-defined,misc]
    """Prompts in, their continuations out."""

    def load_context(self, context: Any) -> None:
        folder = context.artifacts["export"]
        self.tokenizer: Any = transformers.AutoTokenizer.from_pretrained(folder)
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.model.to("cuda" if torch.cuda.is_available() else "cpu")

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # MLflow would enforce hints
        prompts = model_input.iloc[:, 0] if hasattr(model_input, "iloc") else model_input
        return [self._continue(str(prompt), dict(params or {})) for prompt in prompts]

    def _continue(self, prompt: str, params: dict[str, Any]) -> str:
        context = self.model.config.max_position_embeddings
        params["max_new_tokens"] = min(params["max_new_tokens"], context - 1)
        ids = self.tokenizer(prompt)["input_ids"] or [self.tokenizer.eos_token_id]
        ids = ids[params["max_new_tokens"] - context :]
        if params["temperature"] == 0:
            params = {key: params[key] for key in ("max_new_tokens", "repetition_penalty")}
        tokens = torch.tensor([ids], device=self.model.device)
        output = self.model.generate(
            tokens, attention_mask=torch.ones_like(tokens), do_sample="temperature" in params, **params
        )
        whole, start = (self.tokenizer.decode(part, skip_special_tokens=True) for part in (output[0], ids))
        return str(whole[len(start) :])


mlflow.models.set_model(TextGenerator())
