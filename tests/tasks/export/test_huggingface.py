import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import lmkiln
from lmkiln.errors import InputError
from lmkiln.modeling.inference import TrainedModel
from lmkiln.tasks.export.huggingface import export
from support import Prepared, journal, new_run, prose
from support.families import FAMILIES
from support.training import same_weights, train, trainer, weights


def exported(folder, **sections):
    run = new_run(folder, **sections)
    train(run)
    export(TrainedModel.from_run(run), run.fetch_export())
    return run


@pytest.mark.parametrize(
    ("architecture", "sections"),
    [
        ("Qwen3ForCausalLM", {"model": {"rope_base": 500}}),
        (
            "LlamaForCausalLM",
            {"model": {"qk_norm": False, "tie_embeddings": True, "vocab_size": 320}, "data": {"bos": True}},
        ),
        ("MixtralForCausalLM", {"model": {"qk_norm": False, "moe": {"experts": 4, "expert_width": 24}}}),
        ("Qwen3MoeForCausalLM", {"model": {"moe": {"experts": 4, "every": 2, "noisy": True, "expert_width": 24}}}),
        ("Qwen3ForCausalLM", {"tokenizer": {"kind": "char"}}),
    ],
)
def test_transformers_alone_gives_the_same_ids_logits_and_greedy_text(tmp_path, architecture, sections):
    run = exported(tmp_path, train={"steps": 60}, **sections)
    ours = TrainedModel.from_run(run)
    tokenizer, theirs = (
        AutoTokenizer.from_pretrained(run.fetch_export()),
        AutoModelForCausalLM.from_pretrained(run.fetch_export()),
    )
    assert type(theirs).__name__ == architecture
    text = "<eos> " + prose(1, 5)[0]
    ids = tokenizer(text).input_ids
    assert ids == [ours.tokenizer.bos] * ("data" in sections) + ours.encode(text)
    torch.testing.assert_close(ours.logits(ids[:16]), theirs(torch.tensor([ids[:16]])).logits[0], atol=1e-4, rtol=0)
    greedy = theirs.generate(**tokenizer("The", return_tensors="pt"), max_new_tokens=10, do_sample=False)
    for model in (ours, lmkiln.load(run.fetch_export()), lmkiln.load("tiny", run.store.root, checkpoint=60)):
        assert "The" + model.generate("The", max_new_tokens=10, temperature=0) == tokenizer.decode(
            greedy[0], skip_special_tokens=True
        )


def test_generation_is_seeded_and_goes_on_past_the_context(tmp_path):
    model = lmkiln.load(exported(tmp_path).fetch_export())
    texts = [model.generate(prose(1)[0], seed=seed, max_new_tokens=40) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    assert max(len(model.encode(text)) for text in texts) > 16
    with pytest.raises(InputError, match="top_p"):
        model.generate("x", top_p=2)


def test_an_export_replaces_only_an_export_and_a_damaged_one_is_refused(tmp_path):
    run = exported(tmp_path)
    export(lmkiln.load(run.fetch_export()), run.fetch_export())
    (run.fetch_export() / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match=r"already holds notes\.txt"):
        export(lmkiln.load(run.fetch_export()), run.fetch_export())
    (run.fetch_export() / "model.safetensors").write_bytes(b"")
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        lmkiln.load(run.fetch_export())


def test_init_from_starts_at_those_weights_and_is_strict(tmp_path):
    first = exported(tmp_path)
    second = new_run(tmp_path, name="second", model={"init_from": "tiny"})
    assert same_weights(trainer(second).model.model.state_dict(), weights(first))
    train(second)
    assert journal(second, "train/loss")[1] < journal(first, "train/loss")[1] - 0.3
    other = Prepared(tmp_path / "other", data={"validation": 0.5})
    other_tokenizer = {"kind": "pretrained", "path": str(other.workspace.root / other.dataset.tokenizer)}
    for sections, said in (
        ({"model": {"init_from": str(first.fetch_export()), "layers": 3}}, "model.layers is 2 there and 3 here"),
        ({"model": {"init_from": "tiny"}, "tokenizer": other_tokenizer}, "another tokenizer"),
        ({"model": {"init_from": "nobody"}}, "neither a finished run"),
    ):
        with pytest.raises(InputError, match=said):
            new_run(tmp_path, name="third", **sections)


@pytest.mark.parametrize("family", ["capped", "cognet"])
def test_what_no_stock_class_can_express_loads_in_lmkiln(tmp_path, family):
    run = exported(tmp_path, **FAMILIES[family])
    texts = [
        model.generate("The", max_new_tokens=30)
        for model in (lmkiln.load(run.fetch_export()), TrainedModel.from_run(run))
    ]
    assert texts[0] == texts[1] != ""
