"""The workspaces that earlier releases wrote. Never write these fixtures again: a new format gets a new one.

`format-1` is from the first days of that format: a run of each task, stopped at step 3 of 6 and exported there.

`format-1-last` is from its last release. Its archive has a workspace in `folder`, with the recipes, their text and the
MLflow store, and in `bucket` the objects of one with the same runs:

- `half`, stopped, with `dedup: near` and a benchmark; and its fork `twin`
- `timed`, stopped after `train.minutes` had become steps
- `news`, with a promoted refresh `news-2` and a declined one `news-3`
- `helper`, adapters on `news`; and its stage `helper.polite`, DPO with adapters, stopped
- `cognet`, whose registered model carries that release's code
- the two runs of a sweep of `swept.yaml`

Each fixture's `expected.json` has what its release went on to compute.
"""

import json
import tarfile

from support import ROOT

FIRST = ROOT / "tests/fixtures/format-1"
LAST = ROOT / "tests/fixtures/format-1-last"


def expected(fixture):
    return json.loads((fixture / "expected.json").read_text())


def unpack_last(folder):
    """Unpack `format-1-last`, and return the folder that holds its `folder` and its `bucket`."""
    with tarfile.open(LAST / "workspaces.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
