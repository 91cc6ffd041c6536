"""The Python code with which a user loads an export. The model card shows it, and the export's check runs it."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from ...modeling.chat.conversation import Message
from ...storage.formats.export import BASE_FOLDER, NATIVE, ExportManifest
from ...storage.formats.interface import Interface

_FOLDER = 'folder = "path/to/this/folder"'
_TEXT = "Some text"
_FOUR_BITS = """\
# The adapters were trained over the base in four bits, so load it in four bits again.
four_bits = transformers.BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)"""
_EXACT_FOUR_BITS = """\
for module in model.modules():  # On some CPUs, bitsandbytes would otherwise compute in bf16, and answer differently.
    module.support_avx512bf16_for_cpu = False"""
_GENERATE = """\
output = model.generate(**inputs.to(model.device), max_new_tokens=64)[0]
print(tokenizer.decode(output{new_part}, skip_special_tokens=True))"""


def _literal(value: object) -> str:
    """Return texts, or lists and dicts of them, as Python code that cannot close the card's code block."""
    return json.dumps(value, ensure_ascii=False).replace("`", "\\x60")


class Usage(NamedTuple):
    """How to use one export."""

    metadata: ExportManifest
    interface: Interface
    has_base: bool = False
    """Whether its adapters' base is inside its folder."""
    embedding_rows: int | None = None
    """For adapters that add tokens: the size to which the base's embedding must grow."""

    @property
    def turns(self) -> list[Message] | None:
        """The example's conversation; None for a model of plain text."""
        if not (self.interface.chat_template and self.metadata.task in ("sft", "dpo")):
            return None
        system = [{"role": "system", "content": self.metadata.system_prompt}] if self.metadata.system_prompt else []
        return [*system, {"role": "user", "content": _TEXT}]

    def example(self) -> str:
        """Return a whole program that loads the model, and prints a response."""
        if self.metadata.architecture == NATIVE:
            prompt = _literal(self.turns or _TEXT)
            return f"import lmkiln\n\n{_FOLDER}\nmodel = lmkiln.load(folder)\nprint(model.generate({prompt}))"
        if not self.metadata.has_adapters:
            return "\n".join(["import transformers\n", _FOLDER, self._loading(), "", self._generating()])
        places = [_FOLDER, self._base_line()]
        return "\n".join(["import peft\nimport transformers\n", *places, self._loading(), "", self._generating()])

    def load(self, folder: Path, base_dir: Path | None) -> tuple[Any, Any]:
        """Run the example's own lines on these folders, and return transformers' tokenizer and model."""
        import transformers

        transformers.logging.disable_progress_bar()
        names: dict[str, Any] = {"transformers": transformers, "folder": str(folder), "base": str(base_dir)}
        exec(("import peft\n" if self.metadata.has_adapters else "") + self._loading(), names)
        return names["tokenizer"], names["model"]

    def _base_line(self) -> str:
        base = self.metadata.base
        assert base is not None
        if self.has_base:
            return f'base = folder + "/{BASE_FOLDER}"'
        if base.commit:
            return f"base = {_literal(base.name)}"
        return "base = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path  # or wherever it is now"

    def _loading(self) -> str:
        """Return the lines that make `tokenizer` and `model` from `folder` and `base`."""
        lines = ["tokenizer = transformers.AutoTokenizer.from_pretrained(folder)"]
        kind = "Seq2SeqLM" if self.metadata.task == "translation" else "CausalLM"
        load = f"model = transformers.AutoModelFor{kind}.from_pretrained"
        base = self.metadata.base
        if not (base and self.metadata.has_adapters):
            return "\n".join([*lines, f'{load}(folder, dtype="float32")'])
        options = f", revision={_literal(base.commit)}" if base.commit and not self.has_base else ""
        if self.interface.quantize:
            lines += [_FOUR_BITS, f'{load}(base{options}, dtype="float32", quantization_config=four_bits)']
            lines.append(_EXACT_FOUR_BITS)
        else:
            lines.append(f'{load}(base{options}, dtype="float32")')
        if self.embedding_rows:
            lines.append(f"model.resize_token_embeddings({self.embedding_rows}, mean_resizing=False)")
        lines.append("model.generation_config = transformers.GenerationConfig.from_pretrained(folder)  # where to stop")
        return "\n".join([*lines, "model = peft.PeftModel.from_pretrained(model, folder)"])

    def _generating(self) -> str:
        if not self.turns:
            return f'inputs = tokenizer({_literal(_TEXT)}, return_tensors="pt")\n' + _GENERATE.format(new_part="")
        return "\n".join(
            [
                f"turns = {_literal(self.turns)}",
                'inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")',
                _GENERATE.format(new_part='[inputs["input_ids"].shape[1] :]'),
            ]
        )
