"""Fine-tuning a model that transformers loads, and using the result without lmkiln."""

import json
import re
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, PeftModel
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma3Config

import lmkiln
from lmkiln.errors import InputError
from lmkiln.modeling.inference import TrainedModel
from lmkiln.tasks.export.huggingface import export
from support import new_run, write_jsonl
from support.families import ADAMW, FAMILIES, PRETRAINED, write_base
from support.training import on_ranks, train, trainer

IDS = list(range(5, 20))
ANSWERS = dict(zip("abcdefgh", ["jug", "door", "boats", "coat", "apple", "lamp", "river", "kiln"], strict=True))


def taught(folder, count, **sections):
    rows = [{"user": question, "assistant": answer} for question, answer in list(ANSWERS.items())[:count]]
    source = [{"name": "s", "files": str(write_jsonl(folder / "answers.jsonl", rows))}]
    quiet = {"data": {"validation": 0}, "checkpoint": {"every": 999}}
    run = new_run(folder, source, task="sft", **quiet, **sections)
    train(run)
    return run


def replies(folder, count):
    tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
    for question in list(ANSWERS)[:count]:
        turns = [{"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=30, do_sample=False)
        yield tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])


def test_with_one_id_for_padding_and_the_end_generation_stops_by_itself(tmp_path):
    config = write_base(tmp_path / "base") / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"pad_token": "<eos>"}))
    run = taught(tmp_path, 4, model=PRETRAINED, train=ADAMW | {"steps": 60})
    model = TrainedModel.from_run(run)
    assert [model.generate(question, temperature=0) for question in "abcd"] == list(ANSWERS.values())[:4]
    export(model, run.fetch_export())
    assert list(replies(run.fetch_export(), 4)) == [f"{answer}<eos>" for answer in list(ANSWERS.values())[:4]]


@pytest.mark.parametrize("base", [{}, {"gpt2": True}, {"tie_word_embeddings": False}])
def test_what_a_four_bit_base_learnt_survives_merging_with_added_tokens(tmp_path, base):
    write_base(tmp_path / "base", **base)
    model = PRETRAINED | {"lora": {}, "quantize": "nf4"}
    settings = {"steps": 120, "optimizer": {"lr": 5e-3}}
    run = taught(tmp_path, 8, model=model, train=settings, tokenizer={"add_tokens": ["<extra>"]})
    with safe_open(run.checkpoints.fetch(120) / "rank-00000.safetensors", "pt") as file:
        assert all(re.search("lora_|trainable_tokens|^guard/", name) for name in file.keys())  # noqa: SIM118
    export(TrainedModel.from_run(run), run.fetch_export())
    export(lmkiln.load(run.fetch_export()), tmp_path / "merged", merge=True)
    assert list(replies(tmp_path / "merged", 8)) == [f"{answer}<eos>" for answer in ANSWERS.values()]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    tied = merged.get_output_embeddings().weight is merged.get_input_embeddings().weight
    assert (merged.config.vocab_size, len(merged.get_input_embeddings().weight)) == (304, 304)
    assert merged.config.tie_word_embeddings == tied == base.get("tie_word_embeddings", True)


def test_adapters_load_with_peft_alone_and_only_on_their_own_base(tmp_path):
    write_base(tmp_path / "base")
    run = new_run(tmp_path, **FAMILIES["lora"])
    train(run)
    model = TrainedModel.from_run(run)
    export(model, tmp_path / "out/adapters")
    theirs = AutoPeftModelForCausalLM.from_pretrained(tmp_path / "out/adapters")
    ids = [*IDS, 301]
    torch.testing.assert_close(theirs(torch.tensor([ids])).logits[0], model.logits(ids), atol=1e-4, rtol=0)
    shutil.move(tmp_path / "base", tmp_path / "moved")
    with pytest.raises(InputError, match="--base"):
        lmkiln.load(tmp_path / "out/adapters")
    assert torch.equal(lmkiln.load(tmp_path / "out/adapters", base=tmp_path / "moved").logits(ids), model.logits(ids))
    write_base(tmp_path / "base", seed=1)
    with pytest.raises(InputError, match="is not the base"):
        lmkiln.load(tmp_path / "out/adapters")


@pytest.mark.parametrize(
    ("model", "said"),
    [
        ({"lora": {"targets": ["q_proj", "v_prog"]}}, "no map called 'v_prog'; it has down_proj"),
        ({"context": 5000}, "2,048 positions"),
        ({"path": "./nowhere", "lora": {}}, "model.path: there is no"),
        ({"quantize": "nf4"}, "add `lora"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, model, said):
    write_base(tmp_path / "base")
    with pytest.raises(InputError, match=said):
        trainer(new_run(tmp_path, model=PRETRAINED | model))


def test_only_the_text_part_of_a_multimodal_base_is_trained(tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = sizes | {"vocab_size": 300, "num_key_value_heads": 1, "head_dim": 8}
    config = Gemma3Config(
        text_config=text, vision_config=sizes | {"image_size": 32, "patch_size": 16}, mm_tokens_per_image=4
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(write_base(tmp_path / "base"))
    for name, lora in (("whole", None), ("adapters", {})):
        settings = {"steps": 2, "optimizer": {"kind": "muon"}}
        names = train(new_run(tmp_path, name=name, model=PRETRAINED | {"lora": lora}, train=settings)).model.parameters
        assert {"language_model" in own for own in names} == {True}


@pytest.mark.slow
def test_adapters_trained_compiled_under_ddp_load_plain(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_COMPILE_OVERRIDE_BACKENDS", ">=0:aot_eager")  # generated code is tested elsewhere
    write_base(tmp_path / "base")
    sections = {
        "model": PRETRAINED | {"lora": {}},
        "train": ADAMW | {"steps": 4},
        "eval": {"sampling": {"max_new_tokens": 2}},
    }
    run, plain = (new_run(tmp_path, name=name, **sections) for name in "ab")
    on_ranks(2, [(run, ["compute.compile=true"], {})], tmp_path)
    train(plain)
    export(TrainedModel.from_run(run), run.fetch_export())
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path / "base"), run.fetch_export())
    logits = theirs(torch.tensor([IDS])).logits[0]
    torch.testing.assert_close(logits, TrainedModel.from_run(plain).logits(IDS), atol=1e-3, rtol=0)
    with theirs.disable_adapter():
        assert not torch.allclose(logits, theirs(torch.tensor([IDS])).logits[0], atol=0.1)
