"""What loading a pretrained model must not do."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support.web import serving

AS_BITSANDBYTES_DOES = """
import contextlib, kernels, lmkiln.modeling
with contextlib.suppress(Exception):
    kernels.get_kernel("kernels-community/quantization-bitsandbytes", version=1)
with contextlib.suppress(Exception):
    kernels.get_kernel("some/other", version=1)
"""


def test_bitsandbytes_kernel_is_not_asked_of_the_hub():
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Hub)) as server:
        env = {name: value for name, value in os.environ.items() if name != "LOCAL_KERNELS"}
        env["HF_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        subprocess.run([sys.executable, "-c", AS_BITSANDBYTES_DOES], env=env, check=True)
    assert any("some" in path for path in asked)
    assert not any("kernels-community" in path for path in asked)


def test_loading_adapters_asks_the_hub_for_no_kernel():
    code = """
import kernels
kernels.get_kernel = lambda *_, **__: print("asked")
from lmkiln.modeling.common import import_bitsandbytes_offline
import_bitsandbytes_offline()
import sys, peft
print("bitsandbytes" in sys.modules, sys.modules["kernels"] is kernels)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True True\n"
