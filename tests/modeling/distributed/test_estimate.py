"""`plan --on`, and the check of memory before a run."""

import pytest

import lmkiln
from lmkiln import Recipe
from lmkiln.cli.commands.plan import format_plan
from lmkiln.errors import InputError
from lmkiln.modeling.distributed.machines import data_sheet_teraflops, named_machines
from lmkiln.modeling.models import build_model
from lmkiln.recipes.model import PretrainedConfig
from lmkiln.storage.workspace import Workspace
from lmkiln.tasks.runs.check import Part, check
from lmkiln.tasks.runs.plan import plan
from support import Prepared, write_recipe

ONE_B = {"width": 1536, "layers": 24, "heads": 24, "kv_heads": 24, "ffn_width": 6144, "context": 1024}
THIRTEEN_B = {"width": 5120, "layers": 40, "heads": 40, "kv_heads": 40, "ffn_width": 14336, "context": 4096}


def planned(folder, on, *overrides, model=ONE_B):
    sections = {"model": model, "train": {"steps": 1000, "batch_size": 128}, "checkpoint": {"keep": 1}}
    return plan(Recipe.load(write_recipe(folder, **sections), overrides), Workspace(folder / "workspace"), on)


@pytest.mark.parametrize(
    ("text", "nodes", "expected"),
    [
        ("8xH100", 1, ("H100", 1, 8)),
        ("8xH100", 4, ("H100", 4, 8)),
        ("64 x h100", 1, ("H100", 8, 8)),
        ("RTX 4090", 1, ("RTX4090", 1, 1)),
        ("2xA100", 1, ("A100-80GB", 1, 2)),
        ("4xa100-40gb", 1, ("A100-40GB", 1, 4)),
        ("2x48GB,360TFLOPS", 1, ("48GB,360TFLOPS", 1, 2)),
    ],
)
def test_machines_are_named_as_people_write_them(text, nodes, expected):
    machines = named_machines(text, nodes)
    assert (machines.name, machines.nodes, machines.local_ranks) == expected


@pytest.mark.parametrize("text", ["", "8", "0xH100", "8xH900", "1x0GB,5TFLOPS"])
def test_other_names_are_refused_with_the_known_ones(text):
    with pytest.raises(InputError, match=r"--on: .*H100.*T4"):
        named_machines(text, 1)


def test_a_gpu_is_known_by_its_drivers_name():
    names = [
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H100 PCIe",
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA L40S",
        "NVIDIA L40",
        "Tesla T4",
    ]
    assert list(map(data_sheet_teraflops, names)) == [989, 756, 312, 362, None, 65]


def test_the_hours_follow_from_the_flops_and_the_stated_mfu(tmp_path):
    report = planned(tmp_path, "8xH100")
    estimate = report.estimate
    assert (estimate.fits, estimate.strategy, estimate.micro_batch_size) == (True, "ddp", 16)
    per_token = 6 * (report.parameters.total - 320 * 1536) + 12 * 24 * 1536 * 1024
    at_the_peak = per_token * 1000 * 128 * 1024 / (8 * 989e12) / 3600
    assert estimate.hours.model_dump() == pytest.approx(
        {"low": at_the_peak / 0.48, "high": at_the_peak / 0.35}, rel=1e-3
    )
    minutes = f"{60 * at_the_peak / 0.48:.1f} to {60 * at_the_peak / 0.35:.1f} minutes"
    assert f"an estimate: {minutes} on 8xH100, at 35% to 48% MFU" in format_plan(report)
    assert planned(tmp_path, "T4").hardware.precision == "fp16"


@pytest.mark.parametrize(
    ("on", "least", "overrides"),
    [
        ("8xH100", "on 8xH100 with compute.activation_checkpointing=true", ["compute.activation_checkpointing=true"]),
        ("H100", "on 4xH100 with compute.activation_checkpointing=true", ["compute.activation_checkpointing=true"]),
    ],
)
def test_what_does_not_fit_is_told_the_least_that_would(tmp_path, on, least, overrides):
    report = planned(tmp_path, on, "model.context=8192", model=THIRTEEN_B)
    assert (report.estimate.fits, report.estimate.least) == (False, least)
    assert f"It would fit {least}" in report.problems[0]
    assert planned(tmp_path, least.split()[1], "model.context=8192", *overrides, model=THIRTEEN_B).estimate.fits


def test_shards_span_the_fewest_nodes_that_fit(tmp_path):
    def shards(on):
        return planned(tmp_path, on, "compute.activation_checkpointing=true", model=THIRTEEN_B).estimate.shards

    assert (shards("64xH100"), shards("64xL4")) == (8, 16)
    assert "does not divide the 8" in planned(tmp_path, "8xH100", "compute.shards=3").problems[0]


@pytest.mark.parametrize("task", ["lm", "sft", "translation"])
def test_this_machine_gets_an_estimate_before_and_after_the_data_is_prepared(tmp_path, task):
    hours = []
    for dry in (True, False):
        prepared = Prepared(tmp_path, task=task, dry=dry, train={"steps": None, "epochs": 3})
        hours.append(plan(prepared.recipe, prepared.workspace).estimate.hours.low)
    assert 0.5 < hours[0] / hours[1] < 3


def test_run_refuses_a_model_that_cannot_fit_before_it_prepares_anything(tmp_path):
    recipe = write_recipe(tmp_path, model=THIRTEEN_B | {"layers": 1000})
    with pytest.raises(InputError, match=r"a rank needs about [\d.]+ GB.*smaller model"):
        lmkiln.run(recipe, tmp_path / "workspace")
    assert not (tmp_path / "workspace/cache/clean").exists()


def test_rows_that_may_be_short_are_warned_of_and_not_refused(tmp_path, caplog):
    sizes = {"model": {"context": 2**16}, "train": {"batch_size": 2**14}, "compute": {"micro_batch_size": 2**14}}
    prepared = Prepared(tmp_path, task="sft", dry=True, **sizes)
    report = plan(prepared.recipe, prepared.workspace)
    check(prepared.spec, Part.MODEL | Part.MEMORY)
    assert (report.problems, report.estimate.fits) == ([], False)
    assert all("if its rows fill the context" in text for text in (report.warnings[-1], caplog.text))


def test_this_machines_disk_and_packages_do_not_stop_a_plan_for_others(tmp_path):
    report = planned(tmp_path, "8xH100", "compute.attention=flash", "checkpoint.keep=100000", "compute.devices=2")
    assert (report.problems, report.hardware.attention) == ([], "flash")
    assert report.disk.needed > report.disk.available
    assert [words in " ".join(report.warnings) for words in ("GB of disk", "to use all of 8xH100")] == [False, True]


def test_ranks_without_rows_save_no_time(tmp_path):
    few, many = (planned(tmp_path, on, "train.batch_size=8") for on in ("8xH100", "64xH100"))
    assert many.estimate.hours.model_dump() == pytest.approx(few.estimate.hours.model_dump())
    assert "keep 8 of the 64 ranks at work" in " ".join(many.warnings)
    assert "at work" not in " ".join(few.warnings)


def test_a_tight_fit_is_called_so(tmp_path):
    one_row = "compute.micro_batch_size=1"
    needed = planned(tmp_path, "H100", one_row).estimate.peak_gb
    reports = [planned(tmp_path, f"{needed * factor:.1f}GB,900TFLOPS", one_row) for factor in (1.1, 1.3)]
    assert [(r.problems, "tight fit" in " ".join(r.warnings)) for r in reports] == [([], True), ([], False)]


def pretrained(folder, model_type):
    import transformers

    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
    return build_model(PretrainedConfig(path="base", context=128), folder)


def test_a_token_meets_only_its_own_experts_of_a_pretrained_mixture(tmp_path):
    """Mistral gives 46.7B and 12.9B parameters for Mixtral 8x7B, which is transformers' default."""
    model = pretrained(tmp_path, "mixtral")
    counts = model.parameter_counts()
    assert (round(counts.total / 1e9, 1), round(counts.active / 1e9, 1)) == (46.7, 12.9)
    assert model.flop_costs().per_token == 6 * (counts.active - 32000 * 4096)


def test_no_block_lies_inside_another(tmp_path):
    assert [type(block).__name__ for block in pretrained(tmp_path, "mamba").get_blocks()] == ["MambaBlock"] * 32
