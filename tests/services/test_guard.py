import pytest
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route, WebSocketRoute
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect

from ddpipe.errors import UserError
from ddpipe.services.servers import AccessGuard, listen
from tests.helpers import ddpipe


async def greet(socket):
    await socket.accept()
    await socket.send_text("hello")
    await socket.close()


def page(request):
    return PlainTextResponse("page")


APP = Starlette(routes=[WebSocketRoute("/events", greet), Route("/{rest:path}", page, methods=["GET", "POST"])])


@pytest.mark.parametrize(
    ("host", "origin", "status"),
    [
        ("127.0.0.1:4200", None, 200),
        ("localhost:4200", "http://localhost:4200", 200),
        ("[::1]:4200", "http://[::1]:4200", 200),
        ("127.0.0.1:4200", "http://other.example", 403),
        ("127.0.0.1:4200", "http://127.0.0.1:8888", 403),
        ("127.0.0.1:4200", "null", 403),
        ("other.example:4200", "http://other.example:4200", 403),
        ("127.0.0.1.other.example", None, 403),
        ("[", None, 403),
    ],
)
def test_only_a_servers_own_pages_get_in(host, origin, status):
    headers = {"host": host} | ({"origin": origin} if origin else {})
    assert TestClient(AccessGuard(APP, any_host=False)).post("/api", headers=headers).status_code == status


def test_websockets_are_guarded_too():
    client = TestClient(AccessGuard(APP, any_host=False))
    with client.websocket_connect("/events", headers={"host": "localhost"}) as socket:
        assert socket.receive_text() == "hello"
    foreign = {"host": "localhost", "origin": "http://other.example"}
    with pytest.raises(WebSocketDisconnect), client.websocket_connect("/events", headers=foreign):
        pass


def test_a_password_opens_any_host_name_but_no_other_origin():
    client = TestClient(AccessGuard(APP, any_host=True, password="ann:sesame"), "http://team.example")
    assert client.get("/").status_code == 401
    assert client.get("/", auth=("ann", "wrong")).status_code == 401
    assert client.get("/health").status_code == 200
    assert client.post("/", auth=("ann", "sesame"), headers={"origin": "http://team.example"}).status_code == 200
    assert client.post("/", auth=("ann", "sesame"), headers={"origin": "http://other.example"}).status_code == 403


@pytest.mark.parametrize(("server", "remedy"), [("prefect", "PREFECT_API_AUTH_STRING"), ("mlflow", "_PASSWORD")])
def test_listening_beyond_loopback_needs_credentials(server, remedy):
    with pytest.raises(UserError, match=remedy):
        listen(server, "0.0.0.0", 0)


def test_up_refuses_a_port_that_is_taken(site):
    with listen("prefect", "127.0.0.1", 0) as taken:
        done = ddpipe("up", "--workspace", site.workspace, "--prefect-port", taken.getsockname()[1])
    assert done.returncode == 2
    assert "cannot listen" in done.stderr
    assert "Traceback" not in done.stderr
