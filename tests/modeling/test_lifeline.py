import os
import subprocess
import sys

from lmkiln.modeling import lifeline

CHILD = """
import os, sys, time
from lmkiln.modeling import lifeline
lifeline.on_parent_death(lambda: (print("orphaned", flush=True), os._exit(0)))
time.sleep(0.5)
print("alive", flush=True)
time.sleep(60)
"""


def test_a_child_behind_a_wrapper_lives_until_that_is_killed():
    wrapper = ["sh", "-c", '"$@"; true', "sh", sys.executable, "-c", CHILD]
    with subprocess.Popen(wrapper, env=os.environ | lifeline.environment(), stdout=subprocess.PIPE, text=True) as shell:
        assert shell.stdout.readline() == "alive\n"
        shell.kill()
        assert shell.stdout.read() == "orphaned\n"


def test_a_child_whose_parent_died_before_it_looked_notices_at_once():
    name_itself = "from lmkiln.modeling import lifeline; print(*lifeline.environment().popitem())"
    name, dead_pid = subprocess.check_output([sys.executable, "-c", name_itself], text=True).split()
    said = subprocess.check_output([sys.executable, "-c", CHILD], env=os.environ | {name: dead_pid}, text=True)
    assert said == "orphaned\n"
