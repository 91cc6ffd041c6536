"""The bundled recipe `web` through the command, and its report in MLflow and in a browser."""

import gzip
import html
import shutil
from pathlib import Path

import pytest
import yaml

from lmkiln.tasks import init_recipe
from lmkiln.tasks.data import report_page
from support import command, command_json, needs, prose, quiz, read_back, write_jsonl
from support.pages import page, record

SCRIPT = "<script>document.title = 'run'</script><img src=//example.org/a onerror=alert(1)>"


def test_the_page_has_the_funnel_lengths_and_languages(tmp_path):
    german = "Die Größe der Bäume überrascht jeden, der über die Brücke fährt, sagt die Försterin."
    write_jsonl(tmp_path / "<b>.jsonl", [*prose(20), german, "{{ 7 * 7 }}<i>"])
    made = read_back(tmp_path, "<b>.jsonl", min_chars=20)
    text = report_page.render(made.dataset, "lm", made.workspace)
    cells = [("too short", "−1"), ("64 to 127", "1"), ("de", "1"), ("en", "20")]
    assert [cell for cell in cells if '<td>{}</td><td class="number">{}</td>'.format(*cell) not in text] == []
    assert "{{ 7 * 7 }}&lt;i&gt;" in text and "<b>" not in text


def test_the_funnel_follows_the_steps_and_not_the_rows(tmp_path):
    texts = [*prose(1) * 2, "short", *prose(9, seed=1)]
    write_jsonl(tmp_path / "a.jsonl", [{"text": text, "n": number} for number, text in enumerate(texts)])
    made = read_back(tmp_path, "a.jsonl", min_chars=20, where="n < 10")
    assert report_page._funnel(made.source)[:2] == [("where: n < 10", 2, 10), ("too short", 1, 9)]


@pytest.mark.slow
def test_from_a_crawl_to_a_model_and_its_report(tmp_path, prefect):
    needs(shutil.which("chromium"), "chromium is not installed")
    from playwright.sync_api import sync_playwright

    pages = [
        [*prose(5, seed), f"Write to user{seed}@example.org.", "Share this with your friends."] for seed in range(80)
    ]
    records = [
        record(page(map(html.escape, own)).encode(), f"http://site{number % 3}.example/{number}")
        for number, own in enumerate([[SCRIPT], *pages])
    ]
    (tmp_path / "crawl").mkdir()
    (tmp_path / "crawl/a.warc.gz").write_bytes(b"".join(map(gzip.compress, records)))
    write_jsonl(tmp_path / "good/a.jsonl", prose(30, seed=100))
    write_jsonl(tmp_path / "quiz.jsonl", quiz(10))
    tree = yaml.safe_load(init_recipe.bundled("web"))
    tree["data"]["decontaminate"] = tree["eval"]["benchmarks"] = ["quiz.jsonl"]
    tree["data"]["sources"][0]["repetition"] = False  # this prose has few different words
    tree |= {"tokenizer": {"vocab_size": 300}, "model": {"width": 32, "layers": 1, "context": 32}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(tree | {"train": {"steps": 4, "batch_size": 4}}))

    command(tmp_path, "run", "recipe.yaml")
    piece = command_json(tmp_path, "batch", "web", "1")["rows"][0]["pieces"][0]
    assert piece["address"].endswith(f".example/{piece['line'] - 1}")
    on_disk = Path(command_json(tmp_path, "prepare", "recipe.yaml")["report"])
    (in_mlflow,) = (tmp_path / "workspace").rglob("artifacts/data/report.html")
    assert in_mlflow.read_text() == on_disk.read_text()

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        tab = browser.new_page()
        requests = []
        tab.on("request", lambda request: requests.append(request.url))
        tab.goto(on_disk.as_uri())
        assert (tab.title(), requests, tab.locator("script, img").count()) == ("Data report", [on_disk.as_uri()], 0)
        shown = tab.inner_text("body")
        wanted = (SCRIPT, "site1.example", "Just kept", "[EMAIL]", "Share this with your friends.", "held-out accuracy")
        assert [text for text in wanted if text not in shown] == []
