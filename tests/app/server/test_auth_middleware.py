"""The auth middleware's edge cases, in process, in front of an app that answers everything with a 200."""

import time

import httpx
import pytest
from starlette.responses import Response

from petalgate.auth.authenticator import Authenticator
from petalgate.server.middleware.auth import AuthMiddleware
from petalgate.storage.keys import KeyLimits, KeyStore
from petalgate.storage.responses import ResponseStore
from petalgate_common.config.settings import GatewaySettings
from petalgate_common.security.secret import Secret

SECRET = "s" * 24


@pytest.fixture
def guarded(tmp_path):
    def build(**options):
        settings = GatewaySettings(data_dir=tmp_path, **options)
        authenticator = Authenticator(settings, has_keys=bool(settings.api_key))
        app = AuthMiddleware(Response(), settings, authenticator, ResponseStore(tmp_path, 1, 1))
        return httpx.AsyncClient(
            transport=httpx.ASGITransport(app), base_url="http://localhost"
        ), authenticator

    return build


@pytest.mark.parametrize(
    ("origin", "status"),
    [("http://LOCALHOST", 200), ("http://localhost.example", 403), ("http://localhost:81", 403)],
)
async def test_an_origin_must_equal_the_host(guarded, origin, status):
    client, _ = guarded()
    assert (await client.post("/v1/completions", headers={"origin": origin})).status_code == status


@pytest.mark.parametrize(
    ("host", "options", "status"),
    [
        ("app.localhost", {}, 200),
        ("notlocalhost", {}, 403),
        ("gateway.example", {}, 403),
        ("gateway.example", {"no_auth": True}, 200),
    ],
)
async def test_without_keys_only_no_auth_opens_other_host_names(guarded, host, options, status):
    client, _ = guarded(**options)
    assert (await client.get("/v1/models", headers={"host": host})).status_code == status


@pytest.mark.parametrize(("path", "status"), [("/health", 200), ("/health/workers", 401), ("/docs-x", 401)])
async def test_a_path_that_only_begins_like_a_public_one_needs_a_key(guarded, path, status):
    client, _ = guarded(api_key=["k"])
    assert (await client.get(path)).status_code == status


async def test_a_token_opens_no_path_below_its_response(guarded):
    client, authenticator = guarded(api_key=["k"])
    query = {"token": authenticator.token("resp_1", int(time.time()) + 60)}
    assert (await client.get("/v1/responses/resp_1", params=query)).status_code == 200
    assert (await client.get("/v1/responses/resp_1/token", params=query)).status_code == 401


@pytest.mark.parametrize(("signed", "status"), [("/admin/status?a=1", 200), ("/admin/status", 401)])
async def test_a_signature_covers_the_query(guarded, signed, status):
    client, _ = guarded(secret=SECRET)
    headers = {"authorization": str(Secret(SECRET).sign("GET", signed))}
    assert (await client.get("/admin/status?a=1", headers=headers)).status_code == status


@pytest.mark.parametrize(("size", "status"), [(2**20, 200), (2**20 + 1, 413)])
async def test_a_signed_body_has_1_mib(guarded, size, status):
    client, _ = guarded(secret=SECRET)
    headers = {"authorization": str(Secret(SECRET).sign("POST", "/cluster/card", bytes(size)))}
    assert (await client.post("/cluster/card", content=bytes(size), headers=headers)).status_code == status


async def test_a_key_at_its_request_limit_can_still_read_render_and_cancel(guarded, tmp_path):
    key = await KeyStore(tmp_path).create("slow", False, KeyLimits(1, None, None))
    client, _ = guarded()
    client.headers["authorization"] = f"Bearer {key}"
    assert [(await client.post("/v1/responses")).status_code for _ in range(2)] == [200, 429]
    assert (await client.get("/v1/models")).status_code == 200
    assert (await client.post("/v1/responses/resp_1/cancel")).status_code == 200
    assert (await client.post("/console/markdown")).status_code == 200


@pytest.mark.parametrize(
    ("header", "status"), [("bearer k", 200), ("Basic k", 401), ("k", 401), ("Bearer", 401)]
)
async def test_a_key_counts_only_as_a_bearer_token(guarded, header, status):
    client, _ = guarded(api_key=["k"])
    assert (await client.get("/v1/models", headers={"authorization": header})).status_code == status


async def test_losing_the_keys_file_does_not_open_the_gateway(guarded, tmp_path):
    client, _ = guarded()
    await KeyStore(tmp_path).create("only", False, KeyLimits(None, None, None))
    assert (await client.get("/v1/models")).status_code == 401
    (tmp_path / "keys.sqlite3").unlink()
    assert (await client.get("/v1/models")).status_code == 401
