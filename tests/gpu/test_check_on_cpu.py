"""The check for a bare GPU machine, as far as a CPU can run it."""

import sys
import time

import gpu_checks
import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["translation", "fsdp"])
def test_a_short_run_stops_resumes_and_exports(tmp_path, name):
    figures = gpu_checks.short_run(name, tmp_path)
    assert figures["the export's"] == pytest.approx(figures["loss"], abs=0.1)


def test_a_check_that_fails_or_hangs_is_reported_beside_those_that_pass():
    scripts = {"a": "1 / 0", "b": "import time; time.sleep(99)", "c": "print('figures: {\"loss\": 2.5}')"}
    seconds = {"a": 60, "b": 0.2, "c": 60}
    results = {
        name: gpu_checks.isolated([sys.executable, "-c", code], time.monotonic() + seconds[name])
        for name, code in scripts.items()
    }
    text = gpu_checks.report(results)
    assert [result["passed"] for result in results.values()] == [False, False, True]
    assert all(words in text for words in ("ZeroDivisionError", "It ran out of time", "loss 2.5"))
