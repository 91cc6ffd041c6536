import json
import random
import subprocess
import sys
from types import SimpleNamespace

import httpx
import pytest

from lmkiln.flows.task_runner import cut_into_batches
from support import Prepared, command, prose, write_jsonl, write_recipe


def outputs_of(sizes, sources="s"):
    return [SimpleNamespace(job=SimpleNamespace(size=size, source=source)) for source in sources for size in sizes]


@pytest.mark.parametrize("workers", [1, 2, 16])
def test_batches_are_few_keep_to_one_source_and_let_the_workers_end_together(workers):
    dice = random.Random(0)
    outputs = outputs_of([dice.randrange(10**5) for _ in range(10_000)], "ab")
    batches = cut_into_batches(outputs, workers)
    assert sorted(id(output) for batch in batches for output in batch) == sorted(map(id, outputs))
    assert all(len({output.job.source for output in batch}) == 1 for batch in batches)
    assert len(batches) <= 10 * workers
    loads = [0] * workers
    for batch in batches:
        loads[loads.index(min(loads))] += sum(output.job.size + 10**5 for output in batch)
    assert max(loads) < 1.05 * min(loads)


def test_a_large_job_is_a_batch_of_its_own_and_starts_first():
    first, *_ = cut_into_batches(outputs_of([10, 5 * 10**9, 10, 10**6]), 2)
    assert [output.job.size for output in first] == [5 * 10**9]


@pytest.mark.slow
def test_prefect_shows_each_source_in_a_few_tasks_and_the_workers_import_none_of_it(tmp_path, prefect):
    for number in range(30):
        write_jsonl(tmp_path / f"corpus/{number}.jsonl", prose(20, number))
    (tmp_path / "mine.py").write_text("import sys\ndef rule(text):\n    assert 'prefect' not in sys.modules\n")
    write_recipe(tmp_path, [{"name": "many", "files": "corpus", "filters": "mine:rule"}], compute={"workers": 2})
    command(tmp_path, "prepare")
    for number in (30, 31):
        write_jsonl(tmp_path / f"corpus/{number}.jsonl", prose(20, number))
    command(tmp_path, "prepare")
    query = {"task_runs": {"name": {"like_": "clean many: "}}, "sort": "EXPECTED_START_TIME_ASC"}
    runs = httpx.post(f"{prefect}/task_runs/filter", json=query).json()
    assert [(run["state_name"], run["name"].rpartition(".jsonl")[2]) for run in runs] == [
        ("Completed", " and 29 more"),
        ("Cached", " and 29 more"),
        ("Completed", " and 1 more"),
    ]


@pytest.mark.slow
@pytest.mark.parametrize(("setting", "said"), [("workers=2", "starting 2 workers"), ("dask=local", "starting Dask")])
def test_a_pool_and_dask_write_the_bytes_of_one_process_and_one_dedup_partition(tmp_path, prefect, setting, said):
    texts = prose(300)
    for number in range(3):
        write_jsonl(tmp_path / f"copies/{number}.jsonl", [*texts[50 * number :], texts[number].upper()])
    for number in range(5):
        write_jsonl(tmp_path / f"corpus/{{{number}}}.jsonl", prose(60, 10 + number) + prose(5, 10))
    (tmp_path / "mine.py").write_text(
        "def rule(text):\n    print('noise')\n    return 'no' if text[0] == 'N' else None\n"
    )
    sources = [
        {"name": "copies", "files": "copies"},
        {"name": "limited", "files": "corpus", "filters": "mine:rule", "max_documents": 200},
        {"name": "whole", "files": "corpus"},
    ]
    alone = Prepared(tmp_path, sources, data={"dedup": "near"})
    program = (
        "import sys; from lmkiln.tasks.data.dedup import table; table.BLOCK_ROWS = 397; "
        "from lmkiln.cli.main import main; sys.exit(main())"
    )
    arguments = ["prepare", "--json", "--set", f"compute.{setting}", "--workspace", "spread"]
    result = subprocess.run([sys.executable, "-c", program, *arguments], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert said in result.stderr
    spread = json.loads(result.stdout)["sources"]
    assert spread["copies"]["dropped"] == alone.source.dropped == {"duplicate": 450, "near duplicate": 3}
    paths = [path for source in spread.values() for side in ("train", "validation") for path in source[side]["shards"]]
    expected = [(alone.workspace.root / shard.path).read_bytes() for shard in alone.dataset.shards()]
    assert [(tmp_path / path).read_bytes() for path in paths] == expected != []


@pytest.mark.slow
def test_a_fault_in_a_worker_is_still_one_message(tmp_path, prefect):
    write_jsonl(tmp_path / "corpus/good.jsonl", prose(60))
    (tmp_path / "corpus/cut.jsonl.gz").write_bytes(b"\x1f\x8b\x08")
    write_recipe(tmp_path, [{"name": "s", "files": "corpus"}], compute={"workers": 2})
    message = command(tmp_path, "prepare", status=2).stderr
    assert "cut.jsonl.gz cannot be read" in message
    assert "Traceback" not in message
