from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route
from starlette.testclient import TestClient

from ddpipe.services import servers


def busy_for(collisions):
    bodies = []

    async def write(request):
        bodies.append(await request.body())
        if len(bodies) <= collisions:
            raise RuntimeError("database is locked")
        return Response(bodies[-1], 201)

    app = Starlette(
        routes=[Route("/", write, methods=["POST"])], exception_handlers={Exception: lambda *_: Response("", 503)}
    )
    return TestClient(servers.RetryOnBusyDatabase(app), raise_server_exceptions=False), bodies


def test_a_write_that_collides_is_made_again():
    client, bodies = busy_for(2)
    response = client.post("/", content=b"run")
    assert (response.status_code, response.content, bodies) == (201, b"run", [b"run"] * 3)


def test_a_server_that_stays_busy_says_so(monkeypatch):
    monkeypatch.setattr(servers, "MAX_ATTEMPTS", 3)
    client, bodies = busy_for(99)
    assert (client.post("/").status_code, len(bodies)) == (503, 3)
