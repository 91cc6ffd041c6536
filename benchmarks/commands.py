"""How long the quick commands take, in a folder whose `recipe.yaml` has been run: `commands.py FOLDER`."""

import subprocess
import sys
import time

from common import LMKILN


def measure(*arguments, remark=""):
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        subprocess.run([LMKILN, *arguments], cwd=sys.argv[1], capture_output=True, check=True)
        seconds.append(time.perf_counter() - began)
    print(f"{' '.join(arguments)}{remark}: {min(seconds):.2f} s", flush=True)


if __name__ == "__main__":
    for command in ("--help", "status", "plan", "prepare"):
        measure(command)
    with subprocess.Popen([LMKILN, "ui", "--json"], cwd=sys.argv[1], stdout=subprocess.PIPE) as ui:
        ui.stdout.readline()
        measure("prepare", remark=", while `ui` is up")
        ui.terminate()
