import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import sacrebleu
import torch
import torch.nn.functional as F
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import lmkiln
from lmkiln.errors import InputError
from lmkiln.modeling.data.translation import batch_boundaries
from lmkiln.modeling.inference import TrainedModel
from lmkiln.modeling.nn import loss
from lmkiln.modeling.objectives.translation import bleu_chrf
from lmkiln.storage.run.translations import read_test_signatures
from lmkiln.tasks.evaluate.final_model import average_checkpoints, export_final_model
from support import COLUMNS, LMKILN, corpus, journal, new_run, pairs, write_jsonl
from support.training import train, trainer, weights

LINES = [pair["from"] for pair in pairs(17, 9)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("translation")
    sources = [
        {"name": split, "files": write_jsonl(folder / f"{split}.jsonl", pairs(count, count)).name, "split": split}
        | COLUMNS["translation"]
        for split, count in (("train", 600), ("validation", 15), ("test", 20))
    ]
    settings = {
        "data": {"validation": "auto"},
        "tokenizer": {"vocab_size": 500},
        "checkpoint": {"every": 999, "keep": 1},
    }
    run = new_run(folder, sources, task="translation", train={"steps": 200}, eval={"every": 50}, **settings)
    train(run)
    export_final_model(run)
    return run


def test_smoothing_and_its_gradients_equal_pytorchs():
    torch.manual_seed(0)
    inputs = torch.randn(50, 16, requires_grad=True), torch.randn(40, 16, requires_grad=True)
    targets = torch.randint(40, (50,)).masked_fill(torch.rand(50) < 0.3, -100)
    plain = F.cross_entropy(inputs[0] @ inputs[1].T, targets, reduction="sum", label_smoothing=0.1)
    ours = loss.cross_entropy(*inputs, targets, 0.1)["loss"]
    torch.testing.assert_close(*((own, torch.autograd.grad(own, inputs)) for own in (ours, plain)))


def test_the_noam_schedule(tmp_path):
    settings = {"optimizer": {"kind": "adamw"}, "schedule": {"kind": "noam", "warmup": 4}, "steps": 9}
    run = new_run(tmp_path, task="translation", train=settings, data={"validation": 0})
    train(run)
    assert journal(run, "train/lr") == pytest.approx({u: 32**-0.5 * min(u**-0.5, u * 4**-1.5) for u in range(1, 10)})


@pytest.mark.parametrize("seed", range(20))
def test_cuts_leave_no_pair_over_and_fill_the_budget(seed):
    dice = np.random.default_rng(seed)
    lengths, budget = np.sort(dice.integers(1, 40, dice.integers(1, 300))), int(dice.integers(20, 200))
    found = batch_boundaries(lengths, budget)
    assert (found[0], found[-1]) == (0, len(lengths))
    for start, stop in pairwise(found):
        assert stop - start == 1 or 0 < (stop - start) * lengths[stop - 1] <= budget
        assert stop == len(lengths) or (stop - start + 1) * lengths[stop] > budget


def test_each_pass_over_real_text_takes_every_pair_anew_with_little_padding(tmp_path):
    for side in ("de", "en"):
        (tmp_path / side).write_bytes(b"".join(corpus(f"multi30k/train.{side}").read_bytes().splitlines(True)[:6000]))
    source = {"name": "s", "source": "de", "target": "en"}
    sections = {"tokenizer": {"vocab_size": 2000}, "train": {"steps": None, "epochs": 1, "batch_tokens": 2048}}
    run = new_run(tmp_path, [source], task="translation", **sections)
    own, steps = trainer(run).data.batches, run.total_steps
    passes = [[own.batch(first + step) for step in range(steps)] for first in (1, 1 + steps)]
    members = [[frozenset(map(bytes, batch.targets)) for batch in batches] for batches in passes]
    assert len(set(members[0]) & set(members[1])) < 0.2 * steps
    arrays = [array for batch in passes[0] for array in (batch.targets, batch.by_row["source"])]
    assert max(array.size for array in arrays) <= 2048
    assert sum((array < 0).sum() for array in arrays) < 0.15 * sum(array.size for array in arrays)
    seen = [Counter(bytes(row[row >= 0]) for batch in batches for row in batch.targets) for batches in passes]
    assert seen[0] == seen[1]
    assert seen[0].total() == run.dataset().sources["s"].train.documents


def test_validation_equals_a_plain_sum_whatever_the_micro_batch(run):
    model = TrainedModel.from_run(run)
    held = model.objective.eval_sets(run.dataset().validation(), run.store, 600)
    (own,) = held.values()
    targets = [[*model.encode(text), model.tokenizer.eos] for text in own.examples["reference"].to_pylist()]
    logits = torch.cat(
        [
            model.logits([model.metadata.start_token, *t[:-1]], s)
            for s, t in zip(own.examples["source"].to_pylist(), targets, strict=True)
        ]
    )
    wanted = torch.tensor([token for target in targets for token in target])
    by_pair = F.cross_entropy(logits, wanted, reduction="none").split(list(map(len, targets)))
    nats = np.bincount(own.rows, model.scorer.losses(own).by_target)
    assert nats == pytest.approx([part.sum().item() for part in by_pair], abs=1e-4)
    for size in (1, 3):
        metrics = model.objective.evaluate(replace(model.scorer, micro_batch_size=size), held)
        assert metrics["val/loss"] == pytest.approx(F.cross_entropy(logits, wanted).item(), abs=1e-6)
        assert metrics["val/accuracy"] == pytest.approx((logits.argmax(-1) == wanted).float().mean().item())


def test_a_line_comes_out_for_each_line_whatever_the_batch(run):
    model, lines = lmkiln.load(run.fetch_export()), [*LINES[:5], "", *LINES[5:], " ", " ".join(LINES * 2)]
    results = [model.translate(lines, batch_size=size) for size in (1, 3, 20)]
    assert results[0] == results[1] == results[2]
    assert [bool(line) for line in results[0]] == [bool(line.strip()) for line in lines]


def test_one_beam_is_greedy(run):
    model = lmkiln.load(run.fetch_export())
    for line, translation in zip(LINES, model.translate(LINES, beam=1), strict=True):
        ids = [model.metadata.start_token]
        while ids[-1] != model.tokenizer.eos:
            ids.append(int(model.logits(ids, [*model.encode(line), model.tokenizer.eos])[-1].argmax()))
        assert model.decode(ids[1:-1]).strip() == translation


def test_transformers_alone_translates_alike(run):
    tokenizer, theirs = (
        AutoTokenizer.from_pretrained(run.fetch_export()),
        AutoModelForSeq2SeqLM.from_pretrained(run.fetch_export()),
    )
    output = theirs.generate(**tokenizer(LINES, padding=True, return_tensors="pt"))
    assert theirs.generation_config.num_beams == 4
    assert [text.strip() for text in tokenizer.batch_decode(output, skip_special_tokens=True)] == lmkiln.load(
        run.fetch_export()
    ).translate(LINES)


@pytest.mark.parametrize(("given", "repeats"), [(None, False), (0, True)])
def test_the_embedding_has_the_blocks_dropout_unless_it_has_its_own(tmp_path, given, repeats):
    """New blocks add nothing to their input, so only the embedding's dropout shows."""
    own = trainer(new_run(tmp_path, task="translation", model={"dropout": 0.5, "embedding_dropout": given}))
    tokens = torch.arange(5, 25)[None]
    assert torch.equal(*(own.model(tokens, source=tokens) for _ in range(2))) == repeats


def test_the_embedding_decays_by_default_under_muon_only(tmp_path):
    for kind, decay in (("auto", 0.5), ("adamw", 0)):
        run = new_run(tmp_path, name=kind, task="translation", train={"optimizer": {"kind": kind}})
        assert run.recipe().train.optimizer.embedding_decay == decay
    for adamw in (["train.optimizer.kind=adamw"], ["train.optimizer.kind=auto", "model.init_from=auto"]):
        with pytest.raises(InputError, match="is for Muon"):
            run.recipe().with_overrides([*adamw, "train.optimizer.embedding_decay=0.5"])


def test_a_model_may_start_from_one_whose_embedding_began_and_dropped_otherwise(run, tmp_path):
    sections = {"tokenizer": {"kind": "pretrained", "path": str(run.fetch_export())}}
    sections["model"] = {"init_from": str(run.fetch_export()), "embedding_dropout": 0.1, "embedding_init": 2}
    own = trainer(new_run(tmp_path, task="translation", **sections))
    assert torch.equal(own.model.model.embedding, lmkiln.load(run.fetch_export()).parallel.model.embedding)


def test_the_sacrebleu_command_on_the_output_of_translate_gives_the_test_score(run, tmp_path):
    (tmp_path / "references").write_text("".join(pair["to"] + "\n" for pair in pairs(20, 20)))
    text = "\ufeff" + "\r\n".join(pair["from"] for pair in pairs(20, 20))
    output = subprocess.check_output([LMKILN, "translate", run.fetch_export()], input=text.encode())
    scorer = [sys.executable, "-m", "sacrebleu", tmp_path / "references", "-m", "bleu", "chrf", "-w", "6"]
    theirs, ours = json.loads(subprocess.check_output(scorer, input=output)), run.latest_metrics()
    assert [ours["test/bleu"], ours["test/chrf"]] == pytest.approx([own["score"] for own in theirs])
    assert read_test_signatures(run)["bleu"] == theirs[0]["signature"]
    assert ours["test/bleu"] > 30


def test_the_last_evaluated_checkpoints_stay_to_be_averaged(run):
    assert run.checkpoints.steps()[-3:] == [100, 150, 200]
    assert run.checkpoints.best() == max(journal(run, "val/bleu").items(), key=lambda item: item[::-1])[0]
    mean = average_checkpoints(run, [100, 150, 200], "cpu").parallel.parameters["embedding"]
    torch.testing.assert_close(mean, sum(weights(run, step)["embedding"] for step in (100, 150, 200)) / 3)


def test_references_stay_raw_and_a_chinese_one_is_scored_by_its_characters(tmp_path):
    references = ["陶工把蓝色的罐子搬到河边。", "老猫忘记了最后一个苹果 ½。"]
    write_jsonl(tmp_path / "v.jsonl", [{"from": "a", "to": text} for text in references])
    write_jsonl(tmp_path / "t.jsonl", pairs(50))
    sources = [
        {"name": n, "files": f"{n[0]}.jsonl", "split": n} | COLUMNS["translation"] for n in ("train", "validation")
    ]
    run = new_run(tmp_path, sources, task="translation", tokenizer={"kind": "char"}, data={"validation": 0})
    assert trainer(run).data.eval_sets["validation"].examples["reference"].to_pylist() == references
    guesses = ["陶工把罐子搬到河边。", "老猫忘记了一个苹果。"]
    scored = bleu_chrf(guesses, references)
    assert scored.scores["bleu"] == sacrebleu.corpus_bleu(guesses, [references], tokenize="zh").score > 20
    assert scored.scores["chrf"] == sacrebleu.corpus_chrf(guesses, [references]).score
    assert "tok:zh" in scored.signatures["bleu"]


@pytest.mark.parametrize(
    "sentence",
    ["ខ្ញុំចូលចិត្តអានសៀវភៅ", "ကျွန်တော်စာဖတ်သည်", "ฉันชอบอ่านหนังสือ", "ຂ້ອຍມັກອ່ານປຶ້ມ", "ང་དཔེ་ཆ་ཀློག་རྒྱུར་དགའ།", "ほんをよむのがすき"],
)
def test_a_perfect_translation_scores_100_in_a_script_without_spaces(sentence):
    assert bleu_chrf([sentence], [sentence]).scores == pytest.approx({"bleu": 100, "chrf": 100})
