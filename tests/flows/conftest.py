import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.flows.stack import Background, Servers


@pytest.fixture(scope="session")
def webhook():
    messages = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield SimpleNamespace(url=f"http://127.0.0.1:{server.server_port}/hook", messages=messages)
        server.shutdown()


@pytest.fixture(scope="package")
def up(tmp_path_factory, webhook):
    """One `ddpipe up` for all the tests here that leave it running."""
    workspace = tmp_path_factory.mktemp("up") / "workspace"
    arguments = "up", "--json", "--workspace", workspace, "--workers", 1
    with Background(*arguments, env={"DDPIPE_WEBHOOK_URL": webhook.url}) as command:
        servers = Servers(**command.first_line())
        servers.command, servers.workspace = command, workspace
        servers.run = lambda recipe, *flags: Background("run", recipe, "--workspace", workspace, "--json", *flags)

        def python(script, *arguments):
            env = {"PREFECT_API_URL": f"{servers.prefect_url}/api", "PREFECT_HOME": str(workspace / "services/prefect")}
            with Background("-c", script, *arguments, env=env, program=[sys.executable]) as script_command:
                assert script_command.wait() == 0
                return script_command.out.read_text().split()

        servers.python = python
        yield servers
