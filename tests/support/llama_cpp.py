"""The real llama.cpp's server, on loopback."""

import shutil
import subprocess
from contextlib import contextmanager, suppress

import httpx

from lmkiln.tasks.export import gguf
from lmkiln.tasks.launch.supervisor import free_port
from support import needs, wait_for

EXACT = ("--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32", "--ctx-size", "256", "--threads", "1")


def gguf_file(model, folder, dtype=None):
    paths, _ = gguf.export(model, folder, dtype)
    return next(iter(paths.values()))


@contextmanager
def llama_server(path, options=EXACT):
    """Yield a function that posts JSON to it."""
    needs(shutil.which("llama-server"), "llama.cpp is not installed")
    port = free_port()
    address = ["--host", "127.0.0.1", "--port", str(port), "--parallel", "1", "--offline"]
    with path.with_suffix(".log").open("w") as log:
        server = subprocess.Popen(["llama-server", "-m", path, *address, *options], stdout=log, stderr=log)
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120) as client:

            def is_up():
                assert server.poll() is None, path.with_suffix(".log").read_text()[-2000:]
                with suppress(httpx.TransportError):
                    return client.get("/health").is_success

            wait_for(is_up)
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
    finally:
        server.kill()
        server.wait()
