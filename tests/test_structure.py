"""The rules of the source tree that import-linter's contracts do not cover."""

import subprocess
import sys

from support import ROOT

WITHOUT_TORCH = ["common", "lifeline", "rank", "agent", "train.heartbeat", "optim.defaults", "hf.base_model"]
WITHOUT_TORCH += [f"data.{path.stem}" for path in ROOT.glob("modeling/data/[!_]*.py") if path.stem != "loader"]


def test_what_runs_before_or_outside_training_imports_no_torch():
    code = (
        "import importlib, sys\n"
        "for name in sys.argv[1:]:\n"
        "    importlib.import_module(f'lmkiln.modeling.{name}')\n"
        "    assert 'torch' not in sys.modules, f'{name} imports torch'"
    )
    subprocess.run([sys.executable, "-P", "-c", code, *WITHOUT_TORCH], check=True)
