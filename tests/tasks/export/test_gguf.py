"""GGUF files, as the real llama.cpp loads them."""

import gzip
import json

import pytest
import torch
import transformers

from lmkiln.errors import InputError
from lmkiln.modeling.inference import TrainedModel
from lmkiln.tasks.export import gguf, huggingface
from support import ROOT, corpus, new_run, write_jsonl
from support.families import ADAMW, PRETRAINED, write_base
from support.llama_cpp import gguf_file, llama_server
from support.training import train

PROMPT = "The potter carried a blue jug"
LLAMA3 = {"rope_type": "llama3", "rope_theta": 1e4, "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
MODELS = {
    "qwen3": {"model": {"context": 64}},
    "llama": {"model": {"context": 64, "qk_norm": False, "tie_embeddings": True, "vocab_size": 320}},
    "qwen3 moe": {"model": {"context": 64, "moe": {"experts": 4, "expert_width": 32}}},
    "mixtral": {"model": {"context": 64, "qk_norm": False, "moe": {"experts": 4}}},
    "merged": {"task": "sft", "model": PRETRAINED | {"lora": {"rank": 4}}, "train": ADAMW},
}


def greedy(post, ids, count):
    return post("/completion", prompt=ids, n_predict=count, temperature=0, return_tokens=True, n_probs=1)


def trained(folder, sections):
    if sections["model"].get("kind") == "pretrained":
        write_base(folder / "base", rope_parameters=LLAMA3)
    run = new_run(folder, **sections)
    train(run)
    return TrainedModel.from_run(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_llama_cpp_continues_as_transformers_does(tmp_path, name):
    model = trained(tmp_path, MODELS[name])
    huggingface.export(model, tmp_path / "theirs", merge=name == "merged")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "theirs")
    ids = model.encode(PROMPT)
    expected = theirs.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0]
    log_probs = theirs(expected[None]).logits[0, len(ids) - 1 : -1].log_softmax(-1).amax(-1)
    with llama_server(gguf_file(model, tmp_path / "out", "fp32")) as post:
        reply = greedy(post, ids, 24)
        assert reply["tokens"] == expected[len(ids) :].tolist()
        assert reply["completion_probabilities"][0]["logprob"] == pytest.approx(log_probs[0].item(), abs=1e-3)
        if name == "merged":
            turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
            prompt = post("/apply-template", messages=turns)["prompt"]
            tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "theirs")
            expected_ids = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_dict=False)
            assert post("/tokenize", content=prompt, add_special=True)["tokens"] == expected_ids


@pytest.mark.slow
def test_llama_cpp_tokenizes_alike_and_loads_the_smaller_types(tmp_path):
    by_language = {}
    for row in map(json.loads, gzip.decompress(corpus("languages.jsonl.gz").read_bytes()).splitlines()):
        by_language.setdefault(row["language"], []).append(row["text"])
    texts = ["\n".join(own[:30]) for own in by_language.values()] + [(ROOT / "flows/api.py").read_text()]
    assert len(texts) > 10
    sources = [{"name": "all", "files": write_jsonl(tmp_path / "all.jsonl", texts).name}]
    model = trained(tmp_path, {"sources": sources, "tokenizer": {"vocab_size": 4000}, "model": {"context": 64}})
    ids = model.encode(PROMPT)
    expected = model.logits(ids)[-1].log_softmax(-1).max().item()
    sizes = {}
    for dtype in ("fp16", "bf16", "q8_0"):
        path = gguf_file(model, tmp_path / "out", dtype)
        sizes[dtype] = path.stat().st_size
        with llama_server(path) as post:
            assert greedy(post, ids, 1)["completion_probabilities"][0]["logprob"] == pytest.approx(expected, abs=0.05)
            for text in texts:
                assert post("/tokenize", content=text, add_special=True)["tokens"] == model.encode(text)
    assert sizes["q8_0"] < 0.8 * sizes["fp16"]


@pytest.mark.parametrize(
    ("sections", "reason"),
    [
        ({"model": {"kind": "cognet"}}, "it is a cognet"),
        ({"model": {"norm": "layer"}}, "`norm: rms`"),
        ({"model": {"moe": {"experts": 2, "every": 2}}}, "experts in every layer"),
        ({"model": {}, "tokenizer": {"kind": "char"}}, "not a byte-level BPE"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(tmp_path, sections, reason):
    model = trained(tmp_path, sections | {"train": {"steps": 1}})
    with pytest.raises(InputError, match=reason):
        gguf.export(model, tmp_path / "out", "fp16")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", ["qwen3", "merged"])
def test_an_export_for_transformers_takes_a_dtype(tmp_path, name):
    model = trained(tmp_path, MODELS[name] | {"train": ADAMW | {"steps": 1}})
    expected = model.logits([5, 6, 7])
    huggingface.export(model, tmp_path / "out", merge=name == "merged", dtype="bf16")
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    difference = (TrainedModel.from_export(tmp_path / "out").logits([5, 6, 7]) - expected).abs().max()
    assert 0 < difference < 0.1
