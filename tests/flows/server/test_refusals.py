"""What a Prefect server says when it refuses. The mock answers as Prefect's client expects of Prefect Cloud."""

import json
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support import command, write_recipe
from support.web import serving


@pytest.mark.parametrize(
    ("path", "status", "reason", "said"),
    [
        ("/api/work_pools/", 403, "Your plan does not support hybrid work pools.", "refuses, with HTTP 403: "),
        ("/api/automations/", 403, "This account has all the automations it may have.", "refuses, with HTTP 403: "),
        ("/api/flows/filter", 401, "The key has expired", "wants a login ("),
    ],
)
def test_a_refusal_is_given_in_the_servers_own_words_before_any_schedule_is_made(tmp_path, path, status, reason, said):
    asked = []

    class Cloud(BaseHTTPRequestHandler):
        def do_POST(self):
            asked.append(self.path)
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.path == path:
                self.answer(status, {"detail": reason})
            elif self.path == "/api/work_pools/":
                self.answer(201, json.loads(sent) | {"default_queue_id": "0" * 32})
            else:
                self.answer(200, [])

        def do_GET(self):
            self.answer(404, {"detail": "Not Found"})

        def answer(self, code, body):
            self.send_response(code)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    write_recipe(tmp_path)
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), Cloud)) as server:
        env = {"PREFECT_API_URL": f"http://127.0.0.1:{server.server_port}/api"}
        message = command(tmp_path, "deploy", "--pool", "gpu", "--cron", "0 2 * * *", env=env, status=1).stderr
    assert said + reason in " ".join(message.split())
    assert "/api/deployments/" not in asked
