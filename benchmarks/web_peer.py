"""datatrove's side of `web.py crawl`, in its own environment: FOLDER TOKENIZER. It prints the tokens."""

import sys
import tempfile
from pathlib import Path

from data_peer import language_filter
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.extractors import Trafilatura
from datatrove.pipeline.filters import GopherQualityFilter, GopherRepetitionFilter
from datatrove.pipeline.readers import JsonlReader, WarcReader
from datatrove.pipeline.tokens import DocumentTokenizer
from datatrove.pipeline.writers import JsonlWriter

PROCESSES = 2


def run(folder, tokenizer, out):
    extract = [
        WarcReader(folder),
        Trafilatura(timeout=5, deduplicate=False),  # which would drop the paragraphs that the copies share
        language_filter("en"),
        GopherQualityFilter(min_stop_words=None),
        GopherRepetitionFilter(),
        JsonlWriter(f"{out}/text", compression=None),
        minhash.MinhashDedupSignature(f"{out}/signatures"),
    ]
    pack = [
        JsonlReader(f"{out}/text"),
        minhash.MinhashDedupFilter(f"{out}/remove"),
        DocumentTokenizer(
            f"{out}/tokens", tokenizer_name_or_path=tokenizer, eos_token="<eos>", shuffle_documents=False
        ),
    ]
    stages = [
        (extract, PROCESSES),
        ([minhash.MinhashDedupBuckets(f"{out}/signatures", f"{out}/buckets")], minhash.MinhashConfig().num_buckets),
        ([minhash.MinhashDedupCluster(f"{out}/buckets", f"{out}/remove")], 1),
        (pack, PROCESSES),
    ]
    for number, (steps, tasks) in enumerate(stages):
        logs = f"{out}/logs/{number}"
        LocalPipelineExecutor(steps, tasks=tasks, workers=PROCESSES, logging_dir=logs, start_method="fork").run()
    return sum(path.stat().st_size for path in Path(out).rglob("*.ds")) // 2


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(run(*sys.argv[1:], scratch))
