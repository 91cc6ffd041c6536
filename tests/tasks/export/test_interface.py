"""How a base is to be talked to passes through every task and stage, and into every export."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln import Recipe
from lmkiln.errors import InputError
from lmkiln.modeling.chat_session import ChatSession
from lmkiln.modeling.inference import TrainedModel
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.export.huggingface import export
from lmkiln.tasks.runs.plan import plan
from support import Prepared, later_stages, new_run, prose, write_jsonl, write_recipe
from support.bases import BASES, POSITIONS, write_family
from support.families import PRETRAINED
from support.llama_cpp import gguf_file, llama_server
from support.ways_out import finish, finish_chain, run_the_card

SHORT = {"steps": 2}
GREEDY = {"temperature": 0, "max_new_tokens": 5}


@pytest.mark.parametrize("method", [{}, {"lora": {}}])
def test_the_template_the_stops_and_the_sampling_pass_through_every_stage(tmp_path, method):
    base = lmkiln.load(write_family(tmp_path / "base", "Llama 3")).interface
    assert (len(base.stop_ids), base.sampling) == (3, {"temperature": 0.6, "top_k": 50, "top_p": 0.9})
    again = {
        "name": "again",
        "task": "lm",
        "data": {"sources": [{"name": "s", "files": "prose.jsonl"}]},
        "train": SHORT,
    }
    then = [*later_stages(tmp_path, steps=2), again]
    for run in finish_chain(tmp_path, model=PRETRAINED | method, train=SHORT, then=then):
        assert lmkiln.load(run.export_path).interface == base
        card = run_the_card(run.export_path)
        assert card["tokenizer"].chat_template == BASES["Llama 3"].template
        assert card["model"].generation_config.eos_token_id == base.stop_ids


def test_a_model_continued_on_plain_text_still_takes_conversations(tmp_path):
    write_family(tmp_path / "base", "Qwen 2")
    model = lmkiln.load(finish(new_run(tmp_path, model=PRETRAINED, train=SHORT)).export_path)
    turns = [{"role": "user", "content": "Why?"}]
    plain, reply = model.respond(["Why?", turns], None, GREEDY)
    assert (plain.prompt_ids, model.decode(reply.prompt_ids).endswith("assistant\n")) == (model.encode("Why?"), True)
    assert "".join(ChatSession(model, None, GREEDY).reply("Why?")) == reply.text


def test_the_models_own_sampling_is_the_default(tmp_path):
    model = lmkiln.load(write_family(tmp_path / "base", "Qwen 2"))
    advised = {key: value for key, value in BASES["Qwen 2"].sampling.items() if key != "do_sample"}
    usual = {"temperature": 0.8, "top_k": 50, "top_p": 1, "repetition_penalty": 1}
    assert model.generate("Why?") == model.generate("Why?", **advised) != model.generate("Why?", **usual)


def test_a_base_whose_sampling_transformers_will_not_save_is_exported(tmp_path):
    (write_family(tmp_path / "base", "Qwen 3") / "generation_config.json").write_text('{"temperature": 0.3}')
    run = finish(new_run(tmp_path, model=PRETRAINED, train=SHORT))
    assert json.loads((run.export_path / "generation_config.json").read_text())["temperature"] == 0.3


@pytest.mark.parametrize("family", ["Qwen 3", "Phi-3", "Gemma 3", "Qwen 3.5"])
def test_a_prompt_may_fill_the_bases_context_whatever_the_model_was_tuned_on(tmp_path, family):
    write_family(tmp_path / "base", family)
    run = finish(new_run(tmp_path, task="sft", model=PRETRAINED, train=SHORT))
    model = lmkiln.load(run.export_path)
    card = run_the_card(run.export_path)
    words = " ".join(prose(20)).split()
    prompts = (" ".join(words[:count]) for count in range(len(words)))
    # The reply takes Phi-3 past 256 tokens, where it rotates all positions anew.
    prompt = next(text for text in prompts if len(model.objective.encode_prompt(text)) > 250)
    (ours,) = model.respond([prompt], None, GREEDY | {"max_new_tokens": 12})
    padding = list(range(model.tokenizer.vocab_size, card["model"].config.vocab_size))  # so young a model may pick it
    options = {"max_new_tokens": 12, "do_sample": False, "suppress_tokens": padding or None}
    theirs = card["model"].generate(torch.tensor([ours.prompt_ids]), **options)[0].tolist()
    assert theirs[: len(ours.prompt_ids) + 12] == [*ours.prompt_ids, *ours.ids]
    with pytest.raises(InputError, match=f"context holds {POSITIONS:,}"):
        model.generate(" ".join(words))


def test_a_text_that_is_too_long_to_continue_whole_is_said_to_be(tmp_path, caplog):
    model = lmkiln.load(finish(new_run(tmp_path, train=SHORT)).export_path)
    model.generate("The potter", max_new_tokens=30)
    assert "sees only the end" not in caplog.text
    model.generate(prose(1)[0], max_new_tokens=1)
    assert "the model's context holds 16, so it sees only the end" in caplog.text


def test_a_reply_ends_with_the_context_and_a_sample_that_cannot_fit_does_not_stop_a_run(tmp_path):
    run = finish(new_run(tmp_path, task="sft", train=SHORT, eval={"prompts": [prose(1, sentences=30)[0]]}))
    assert "context holds 160" in json.dumps([entry for entry, _ in run.samples.read()])
    (reply,) = lmkiln.load(run.export_path).respond([prose(1, sentences=4)[0]], None, GREEDY | {"max_new_tokens": 999})
    assert (len(reply.prompt_ids) + len(reply.ids), reply.has_stopped) == (160, False)


WORDS = ["Mädchen", " und", "<extra>", "größer als"]
GERMAN = [f"{text} Das Mädchen und der Hund sind größer als <extra> wir." for text in prose(40, sentences=1)]


@pytest.mark.parametrize(
    ("family", "method"), [(None, {}), ("Qwen 3", {}), ("Llama 3", {"lora": {}}), ("Gemma 3", {"lora": {}})]
)
def test_added_words_are_ordinary_tokens_in_training_and_in_every_export(tmp_path, family, method):
    sections = {"tokenizer": {"add_tokens": [*WORDS, "<|marker|>"]}, "train": SHORT}
    if family:
        write_family(tmp_path / "base", family)
        sections["model"] = PRETRAINED | method
    sources = [{"name": "s", "files": write_jsonl(tmp_path / "de.jsonl", GERMAN).name}]
    prepared = Prepared(tmp_path, sources, **sections)
    added = {word: prepared.tokenizer.encode(word) for word in WORDS}
    assert all(len(ids) == 1 and ids[0] in prepared.rows()[0]["tokens"] for ids in added.values())
    assert len(prepared.tokenizer.encode("<|marker|>")) > 1

    run = finish(new_run(tmp_path, sources, **sections))
    model = lmkiln.load(run.export_path)
    tokenizer = run_the_card(run.export_path)["tokenizer"]
    ids = tokenizer(GERMAN[0], add_special_tokens=False).input_ids
    assert (ids, tokenizer.decode(ids), model.decode(ids)) == (model.encode(GERMAN[0]), GERMAN[0], GERMAN[0])
    with llama_server(gguf_file(model, tmp_path / "gguf")) as post:
        assert post("/tokenize", content=GERMAN[0])["tokens"] == ids
        assert post("/detokenize", tokens=ids)["content"] == GERMAN[0]
    if family:
        pieces = AutoTokenizer.from_pretrained(tmp_path / "base")("Mädchen", add_special_tokens=False).input_ids
        table = AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype="float32").get_input_embeddings()
        started = TrainedModel.from_init_model(run, "cpu").parallel.model.base.get_input_embeddings()
        torch.testing.assert_close(started(torch.tensor(added["Mädchen"]))[0], table(torch.tensor(pieces)).mean(0))


@pytest.mark.parametrize("family", ["Llama 2", "Phi-3", "Mistral"])
def test_added_words_bring_no_space_with_them_and_gguf_is_refused_where_they_would(tmp_path, family):
    write_family(tmp_path / "base", family)
    run = finish(new_run(tmp_path, model=PRETRAINED, train=SHORT, tokenizer={"add_tokens": ["Mädchen", " und"]}))
    model = lmkiln.load(run.export_path)
    tokenizer = run_the_card(run.export_path)["tokenizer"]
    text = "Mädchen, zwei Mädchens (Mädchen) und under."
    ids = tokenizer(text, add_special_tokens=False).input_ids
    assert (ids, tokenizer.decode(ids), model.decode(ids)) == (model.encode(text), text, text)
    assert {model.tokenizer.vocab_size - 2, model.tokenizer.vocab_size - 1} <= set(ids)
    with pytest.raises(InputError, match="would put a space after its added token 'Mädchen'"):
        gguf_file(model, tmp_path / "gguf")


def test_a_word_that_has_a_token_keeps_it(tmp_path):
    write_family(tmp_path / "base", "Qwen 3")
    plain, added = (
        Prepared(tmp_path, model=PRETRAINED, tokenizer={"add_tokens": words}).tokenizer for words in ([], [" the"])
    )
    assert (added.vocab_size, added.encode("in their")) == (plain.vocab_size, plain.encode("in their"))
    with pytest.raises(InputError, match="already spells another token as 'ä'"):
        Prepared(tmp_path, model=PRETRAINED, tokenizer={"add_tokens": ["ä"]})


@pytest.mark.parametrize(
    ("family", "targets", "changed"),
    [
        ("Qwen 3", ["lm_head", "q_proj"], "lm_head.weight"),
        ("Qwen 3 MoE", ["gate_proj", "up_proj", "down_proj"], "model.layers.0.mlp.experts.gate_up_proj"),
    ],
)
def test_adapters_on_a_tied_head_and_on_experts_are_exported_and_merged(tmp_path, family, targets, changed):
    base = AutoModelForCausalLM.from_pretrained(write_family(tmp_path / "base", family), dtype="float32")
    settings = {"steps": 10, "optimizer": {"lr": 5e-3}}
    run = finish(new_run(tmp_path, model=PRETRAINED | {"lora": {"targets": targets}}, train=settings))
    model = lmkiln.load(run.export_path)
    export(model, tmp_path / "merged", merge=True, dtype="fp32")
    ids = model.encode(prose(1)[0])[:16]
    for folder in (run.export_path, tmp_path / "merged"):
        theirs = run_the_card(folder)["model"]
        torch.testing.assert_close(theirs(torch.tensor([ids])).logits[0], model.logits(ids), atol=1e-4, rtol=0)
    assert not torch.equal(theirs.get_parameter(changed), base.get_parameter(changed))
    assert torch.equal(theirs.get_input_embeddings().weight, base.get_input_embeddings().weight)


@pytest.mark.parametrize(
    ("family", "lora", "config", "said"),
    [
        ("Llama 2", {"targets": ["lm_head"]}, {}, "cannot both adapt lm_head and train its rows"),
        ("Qwen 3 MoE", {"targets": ["up_proj"]}, {}, "also targeting gate_proj"),
        ("Qwen 3 MoE", {"dropout": 0.1}, {}, "lora_dropout"),
        ("Qwen 3", {}, {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is stored quantised"),
    ],
)
def test_plan_refuses_what_cannot_be_had(tmp_path, family, lora, config, said):
    path = write_family(tmp_path / "base", family) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    recipe = Recipe.load(write_recipe(tmp_path, task="sft", model=PRETRAINED | {"lora": lora}))
    (problem,) = plan(recipe, Workspace(tmp_path / "workspace")).problems
    assert said in problem
