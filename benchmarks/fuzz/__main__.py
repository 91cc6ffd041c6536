"""Feed one of lmkiln's parsers with mutated inputs, and report each that crashes it, hangs it or exhausts its memory.

    pip install atheris
    python benchmarks/fuzz conditions 10        # the target, and minutes
    python benchmarks/fuzz conditions --replay FILE

A target is a module in this folder. It has `SEEDS`, a list of valid inputs as bytes, and `run(data)`, which hands one
input to lmkiln. It may have `WORDS`, a list of strings for the mutations to insert, and `mutate(data, max_size, seed)`
in place of libFuzzer's mutations. `run` may return, also after counting a bad row, or raise InputError. Anything else
is a finding. The exit status is 1 if there was one.
"""

import argparse
import importlib
import os
import resource
import signal
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris
import psutil

HERE = Path(__file__).parent
sys.path.append(str(HERE.parents[1] / "tests"))  # targets may use the tests' made-up data


class Hang(BaseException):
    """An input took too long. It is no `Exception`, so that no handler in lmkiln takes it for a bad row."""


def raise_hang(*_):
    raise Hang


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("target", choices=sorted(path.stem for path in HERE.glob("[!_]*.py")))
    parser.add_argument("minutes", type=float, nargs="?", default=10)
    parser.add_argument("--seconds", type=int, default=5, help="CPU seconds for one input")
    parser.add_argument("--memory", type=int, default=1000, help="MB on top of what the imports take")
    parser.add_argument("--max-bytes", type=int, default=8192, help="the size of the largest input")
    parser.add_argument("--out", type=Path, help="where the corpus and the findings go; by default a temporary folder")
    parser.add_argument("--replay", type=Path, help="run this one input, and show its traceback")
    return parser.parse_args()


def write_corpus(target, out):
    """Write the target's seeds and words, and return libFuzzer's arguments for them."""
    corpus = out / "corpus"
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.SEEDS):
        (corpus / f"seed-{number}").write_bytes(seed)
    words = ["".join(f"\\x{byte:02x}" for byte in word.encode()) for word in getattr(target, "WORDS", ["0"])]
    (out / "words").write_text("".join(f'"{word}"\n' for word in words))
    return [str(corpus), f"-dict={out / 'words'}", f"-artifact_prefix={out}/"]


def fuzz(target, arguments):
    from lmkiln.errors import InputError

    out = arguments.out or Path(tempfile.mkdtemp(prefix=f"fuzz-{arguments.target}-"))
    deadline = time.monotonic() + 60 * arguments.minutes
    findings = set()
    inputs = 0

    def report(error, data):
        """Keep the first input for each kind of error and each line of lmkiln."""
        frames = traceback.extract_tb(error.__traceback__)
        ours = [frame for frame in frames if not frame.filename.startswith((sys.prefix, sys.base_prefix, str(HERE)))]
        frame = (ours or frames)[-1]
        finding = f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}"
        if finding not in findings:
            findings.add(finding)
            (out / finding).write_bytes(data)
            print(f"FINDING {out / finding}: {str(error)[:200]!r}", flush=True)

    def try_input(data):
        nonlocal inputs
        if time.monotonic() > deadline:
            print(f"{arguments.target}: {inputs:,} inputs, {len(findings)} findings, in {out}", flush=True)
            os._exit(bool(findings))  # libFuzzer has no way to return
        inputs += 1
        try:
            signal.setitimer(signal.ITIMER_PROF, arguments.seconds)
            target.run(data)
        except InputError:
            pass
        except (Exception, Hang) as error:
            report(error, data)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    signal.signal(signal.SIGPROF, raise_hang)
    limit = psutil.Process().memory_info().data + arguments.memory * 2**20
    resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
    # A hang in native code never reaches Python's handler. libFuzzer's own timeout then saves the input, and exits.
    options = [f"-timeout={20 * arguments.seconds}", f"-max_len={arguments.max_bytes}", "-rss_limit_mb=0"]
    mutator = {"custom_mutator": target.mutate} if hasattr(target, "mutate") else {}
    atheris.Setup([sys.argv[0], *write_corpus(target, out), *options, "-verbosity=0"], try_input, **mutator)
    atheris.Fuzz()


def main():
    arguments = parse_arguments()
    if arguments.replay:
        importlib.import_module(arguments.target).run(arguments.replay.read_bytes())
        return
    with atheris.instrument_imports(include=["lmkiln"]):
        target = importlib.import_module(arguments.target)
    fuzz(target, arguments)


if __name__ == "__main__":
    main()
