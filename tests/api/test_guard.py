"""Who gets in, and what of a client reaches a backend."""

import re

import httpx
import pytest

from draftgate.api.guard import LOGGED_OF_A_KIND, Guard
from draftgate.config.load import validate
from draftgate.errors import ConfigError, RequestError
from tests.support.apis import CHAT, PATHS, error_of, request_for
from tests.support.fake_llama import launches, received

KEY, OTHER_KEY = "first-secret-key", "second-secret-key"
APP = "https://app.example"
OPEN = {"allow_anonymous": True}
PRIVATE_NAMES = ("draftgate:8080", "host.docker.internal", "box.local.", "Box.LAN", "a.home.arpa")
MODELS = {"m": {"args": "-m model.gguf"}}


def refusal(headers, **settings):
    try:
        Guard(validate({"models": MODELS, **settings})).admit({"host": "localhost:8080", **headers})
    except RequestError as error:
        return error
    return None


@pytest.mark.parametrize(
    ("headers", "settings", "remedy"),
    [
        ({}, {}, None),
        ({"host": "127.0.0.1:8080"}, {}, None),
        ({"host": "[::1]:8080"}, {}, None),
        ({"host": "LOCALHOST."}, {}, None),
        ({"host": "box.example"}, {}, "allowed_hosts"),
        ({"host": "localhost.box.example"}, {}, "allowed_hosts"),
        ({"host": "127.0.0.1.box.example"}, {}, "allowed_hosts"),
        ({"host": "192.0.2.7:8080"}, {}, "allowed_hosts"),
        ({"host": ""}, {}, "allowed_hosts"),
        ({"host": "Box.example:80"}, {"allowed_hosts": ["box.example"]}, None),
        ({"x-forwarded-for": "192.0.2.7"}, {}, "allow_anonymous"),
        ({"forwarded": "for=192.0.2.7"}, {}, "allow_anonymous"),
        ({"cf-connecting-ip": "192.0.2.7"}, {}, "allow_anonymous"),
        ({"host": "box", "x-real-ip": "192.0.2.7"}, {"allowed_hosts": ["box"]}, "allow_anonymous"),
        ({"origin": "http://localhost:8080"}, {}, None),
        ({"origin": "http://localhost:3000"}, {}, "cors_origins"),
        ({"origin": "null"}, {}, "cors_origins"),
        ({"origin": APP}, {"cors_origins": [APP]}, None),
        ({"origin": f"{APP}.example"}, {"cors_origins": [APP]}, "cors_origins"),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "script"}, {}, "cors_origins"),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, {}, None),
        ({"host": "192.0.2.7", "via": "1.1 proxy"}, {"allow_anonymous": True}, None),
        ({"host": "box.example"}, {"allow_anonymous": True}, "allowed_hosts"),
        ({"origin": APP}, {"allow_anonymous": True}, "cors_origins"),
        *(({"host": name}, OPEN, None) for name in PRIVATE_NAMES),
        *(({"host": name}, {}, "allowed_hosts") for name in PRIVATE_NAMES),
        *(({"host": name}, OPEN, "allowed_hosts") for name in ("", "ai.", "box.lan.example.com")),
        ({"host": "box.lan:8080", "origin": "http://box.lan:8080"}, OPEN, None),
        ({"host": "box.lan:8080", "origin": "http://other.lan"}, OPEN, "cors_origins"),
        ({"origin": "http://localhost:3000"}, OPEN, None),
        ({"origin": "https://[::1]:3000"}, OPEN, None),
        ({"origin": "http://localhost.example.com"}, OPEN, "cors_origins"),
        ({"origin": "null"}, OPEN, "cors_origins"),
        ({"origin": "http://127.0.0.1:5173"}, {"cors_origins": ["localhost"]}, None),
        ({"origin": "localhost"}, {"cors_origins": ["localhost"]}, "cors_origins"),
    ],
)
def test_a_keyless_gateway_says_which_setting_would_admit(headers, settings, remedy):
    error = refusal(headers, **settings)
    if remedy is None:
        assert error is None
    else:
        assert error.status == 403
        assert remedy in error.message


@pytest.mark.parametrize(
    ("headers", "admitted"),
    [
        ({"authorization": f"Bearer {KEY}"}, True),
        ({"authorization": f"bearer  {OTHER_KEY}"}, True),
        ({"x-api-key": KEY, "authorization": "Bearer another-service"}, True),
        ({"x-api-key": KEY, "host": "box.example", "x-forwarded-for": "192.0.2.7"}, True),
        ({}, False),
        ({"authorization": "Bearer"}, False),
        ({"authorization": f"Basic {KEY}"}, False),
        ({"x-api-key": KEY[:-1]}, False),
        ({"x-api-key": KEY.upper()}, False),
        ({"x-api-key": f"{KEY}\xa0"}, False),
    ],
)
def test_keys(headers, admitted):
    error = refusal(headers, api_keys=[KEY, OTHER_KEY], allow_anonymous=True)
    assert (error and error.status) == (None if admitted else 401)


def test_each_refusal_is_logged_once_with_its_setting_and_a_flood_is_not(caplog):
    guard = Guard(validate({"models": MODELS}))
    hosts = ["box.example", "box.example", "$(reboot)\x1b", *(f"{n}.example" for n in range(99))]
    for headers in [*({"host": host} for host in hosts), {"origin": APP}, {"via": "proxy"}]:
        with pytest.raises(RequestError):
            guard.admit(headers)
    assert len(caplog.messages) == LOGGED_OF_A_KIND + 2
    assert caplog.text.count("DRAFTGATE_ALLOWED_HOSTS=box.example,") == 1
    assert f"DRAFTGATE_CORS_ORIGINS={APP}," in caplog.text
    assert "DRAFTGATE_ALLOW_ANONYMOUS=true" in caplog.text
    assert "reboot" not in caplog.text


@pytest.mark.parametrize(
    "headers",
    [
        {"host": "new.example"},
        {"origin": "https://new.example"},
        {"host": "gpubox:8080", "x-forwarded-for": "::1"},
        {"host": "new.example", "x-forwarded-for": "::1"},
    ],
)
def test_the_logged_setting_lets_that_client_in_and_locks_no_other_out(caplog, headers):
    settings = {"allowed_hosts": ["old.example"], "cors_origins": [APP]}
    assert refusal(headers, **settings)
    pasted = re.findall(r"DRAFTGATE_(\w+)=(\S+?),?(?:\s|$)", caplog.text)
    settings |= {key.lower(): value for key, value in pasted}
    assert not refusal(headers, **settings)
    assert not refusal({"host": "old.example", "origin": APP}, **settings)


def test_a_public_address_needs_a_key_or_leave():
    public = {"models": MODELS, "listen": "192.0.2.7:8080"}
    with pytest.raises(ConfigError, match="allow_anonymous"):
        validate(public)
    assert validate(public | {"allow_anonymous": True}).allow_anonymous
    assert validate(public | {"api_keys": [KEY]}).api_keys


@pytest.fixture(scope="module")
def keyed(on_fake):
    return on_fake(api_keys=[KEY, OTHER_KEY], cors_origins=[APP])


@pytest.fixture(scope="module")
def keyless(on_fake):
    return on_fake()


@pytest.fixture(scope="module")
def stranger(keyed):
    with httpx.Client(base_url=keyed.url, trust_env=False, verify=False) as client:
        yield client


POSTED = (*PATHS, "/v1/embeddings", "/v1/messages/count_tokens", "/tokenize", "/completion")
READ = (
    "/v1/models",
    "/v1/models/m",
    "/props",
    "/slots",
    "/models/sse",
    "/metrics",
    "/draftgate/status",
    "/nowhere",
)


def test_everything_but_health_and_pages_needs_a_key(keyed, stranger):
    before = len(received(keyed.binary))
    for path in POSTED:
        assert "API key" in error_of(stranger.post(path, json=request_for(path, "hi")), 401)
    for path in (*READ, "/draftgate/requests", "/v1/models/m.json", "/draftgate/status.json"):
        assert "API key" in error_of(stranger.get(path), 401)
    assert len(received(keyed.binary)) == before
    for path in ("/health", "/v1/health", "/draftgate/", "/"):
        assert stranger.get(path).status_code == 200


def test_a_page_asked_for_without_a_key_does_not_borrow_the_backends(keyed, stranger):
    assert stranger.get("/secrets.json").status_code == 401
    [request] = received(keyed.binary, "/secrets.json")
    assert "authorization" not in request["headers"]


@pytest.mark.parametrize(
    "headers", [{"origin": APP}, {"host": "box.example"}, {"x-forwarded-for": "192.0.2.7"}]
)
def test_the_keyless_rules_cover_every_route(keyless, headers):
    for path in POSTED:
        error_of(keyless.http.post(path, json=request_for(path, "hi"), headers=headers), 403)
    for path in (*READ, "/", "/draftgate/"):
        error_of(keyless.http.get(path, headers=headers), 403)
    assert keyless.http.get("/health", headers=headers).status_code == 200


def test_cors_is_by_list(keyed, stranger):
    asking = {"access-control-request-method": "POST"}
    asking["access-control-request-headers"] = "authorization,x-stainless-os"
    allowed = stranger.options(CHAT, headers=asking | {"origin": APP})
    assert allowed.status_code == 204
    assert allowed.headers["access-control-allow-origin"] == APP
    assert "x-stainless-os" in allowed.headers["access-control-allow-headers"]
    refused = stranger.options(CHAT, headers=asking | {"origin": "https://other.example"})
    assert "cors_origins" in error_of(refused, 403)

    for origin, granted in ((APP, APP), ("https://other.example", None)):
        headers = {"origin": origin}
        replies = [
            keyed.http.post(CHAT, json=request_for(CHAT, "hi", stream=True), headers=headers),
            keyed.http.post("/tokenize", json={"content": "hi"}, headers=headers),
            keyed.http.get("/v1/models", headers=headers),
            keyed.http.get("/", headers=headers),
            stranger.get("/v1/models", headers=headers),
        ]
        assert {r.headers.get("access-control-allow-origin") for r in replies} == {granted}


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/slots/0.json"),
        ("POST", "/slots/0?action=save"),
        ("POST", "/%73lots/0?action=erase"),
        ("POST", "/tokenize/%2e%2e/slots/0?action=erase"),
        ("GET", "/x/%2e%2e/slots%3f.json"),
        ("POST", "/lora-adapters"),
        ("POST", "/props"),
        ("POST", "/models"),
        ("POST", "/tools"),
        ("GET", "/cors-proxy"),
    ],
)
def test_admin_routes_do_not_reach_a_backend(keyed, method, path):
    before = len(received(keyed.binary))
    error_of(keyed.http.request(method, path, json={"filename": "x"}), 404)
    assert len(received(keyed.binary)) == before


def test_keys_and_prompts_stay_where_they_belong(keyed):
    secrets = {"x-api-key": OTHER_KEY, "cookie": "token=my-cookie", "api-key": KEY}
    headers = secrets | {"anthropic-beta": "b", "x-conversation-id": "my-session"}
    for path in POSTED:
        keyed.http.post(path, json=request_for(path, "my-prompt", model="my-name"), headers=headers)
    keyed.http.post(CHAT, content=b'{"messages": my-prompt', headers=headers)
    keyed.http.post(CHAT, json=request_for(CHAT, "my-prompt [fake error-on=*]"), headers=headers)
    keyed.http.get("/v1/models", headers={"authorization": "Bearer my-wrong-key"})

    children = launches(keyed.binary)
    own_keys = {child.env["LLAMA_API_KEY"] for child in children}
    assert all(len(key) >= 24 for key in own_keys)
    assert not any(key in str(child.argv) for child in children for key in own_keys)
    sent = str([(child.env, [r["headers"] for r in child.requests]) for child in children])
    assert not [word for word in (KEY, OTHER_KEY, "my-cookie", "my-session") if word in sent]
    assert received(keyed.binary, CHAT)[-1]["headers"]["anthropic-beta"] == "b"

    files = [path for path in keyed.state_dir.rglob("*") if path.is_file()]
    shown = [keyed.output(), *(path.read_text(errors="replace") for path in files)]
    shown += [keyed.http.get(path).text for path in ("/metrics", "/draftgate/status")]
    shown = str([*shown, keyed.requests()])
    assert not [word for word in (KEY, OTHER_KEY, *own_keys, "my-") if word in shown]
