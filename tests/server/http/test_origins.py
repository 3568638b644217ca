"""No other site's page reaches a server that has no keys, and its own users still do.

The headers are those that the Fetch standard has browsers send, and that nginx, Caddy and Node.js send by default.
"""

import socket

import pytest
from aiohttp.test_utils import make_mocked_request

from infc.runtime.server.config import ServerConfig
from infc.runtime.server.errors import HttpError
from infc.runtime.server.http.origins import OriginPolicy

SITE, OFFICE = "https://pages.example", "llm.office.example"
BROWSER = {"Accept-Language": "en"}
PROXIED = {"Host": OFFICE, "X-Forwarded-For": "10.0.0.9"}


def passes(method, headers, path="/v1/models", is_loopback=True, cors=(), hosts=()):
    origins = OriginPolicy(
        ServerConfig(cors_origins=cors, host="127.0.0.1", allowed_hosts=hosts), is_loopback
    )
    request = make_mocked_request(method, path, {"Host": "127.0.0.1:8000"} | headers)
    try:
        origins.check_host(request)
        origins.check_origin(request)
    except HttpError:
        return False
    return True


@pytest.mark.parametrize(
    "headers", [{"Origin": SITE}, {"Origin": "null"}, {"Host": "pages.example:8000"}], ids=str
)
def test_another_sites_page_gets_403_from_every_kind_of_route(server, headers):
    for path in "/v1/completions", "/v1/messages", "/tokenize":
        assert server.post(path, {"prompt": "a"}, headers=headers).status_code == 403
    for path in "/", "/metrics", "/health", "/v1/models", "/tokenizer_info":
        refusal = server.http.get(path, headers=headers)
        assert refusal.status_code == 403 and "--allowed-host" in refusal.text
    assert server.post("/tokenize", {"prompt": "a"}, headers={"Origin": server.url}).status_code == 200


@pytest.mark.parametrize("is_loopback", [True, False])
def test_what_pages_can_send_is_refused(is_loopback):
    rebound = {"Host": "pages.example:8000"}
    for method, headers in [
        ("POST", {"Origin": "http://127.0.0.1:3000", "Sec-Fetch-Site": "same-site"}),
        ("POST", {"Origin": "http://127.0.0.1:8000.pages.example"}),
        ("POST", {"Origin": "null", "Sec-Fetch-Site": "cross-site"}),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "no-cors"}),
        ("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}),
        ("POST", rebound | {"Origin": "http://pages.example:8000"}),
        ("POST", rebound | {"Origin": "http://pages.example:8000", "X-Forwarded-Host": "localhost"}),
        ("GET", rebound | BROWSER),
        ("GET", rebound | {"Accept-Language": "", "User-Agent": "curl", "X-Forwarded-For": "10.0.0.9"}),
        ("GET", BROWSER | {"Host": "localhost.pages.example"}),
        ("GET", BROWSER | {"Host": "127.0.0.1.pages.example."}),
        ("GET", BROWSER | {"Host": "[bad"}),
    ]:
        assert not passes(method, headers, is_loopback=is_loopback), headers


def test_tunnels_port_maps_proxies_and_editors_need_no_option():
    own = "localhost:9000", "[::1]:9000", "192.168.1.5", "gpubox", "gpubox.local.", "host.docker.internal:1"
    for host in *own, socket.gethostname():
        assert passes("POST", BROWSER | {"Host": host, "Origin": f"http://{host}"}), host
    apps = "app://obsidian.md", "http://tauri.localhost", "file://"
    for origin in "vscode-webview://1a2b", "vscode-file://vscode-app", *apps:
        assert passes("POST", {"Origin": origin, "Sec-Fetch-Site": "cross-site"})
    # The runbook's nginx rewrites Host, and Caddy keeps it.
    assert passes("POST", {"Origin": f"https://{OFFICE}", "Sec-Fetch-Site": "same-origin"})
    assert passes("POST", PROXIED) and passes("GET", PROXIED)
    assert passes("POST", {"Host": OFFICE, "X-Real-IP": "10.0.0.9"})
    assert passes("GET", {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"}, "/")
    for headers in {}, {"Accept-Language": "*", "Sec-Fetch-Mode": "cors"}:
        assert passes("GET", {"Host": OFFICE} | headers, "/metrics", is_loopback=False)


def test_the_options_name_more_hosts_and_sites():
    page = BROWSER | {"Origin": f"http://{OFFICE}"}
    for headers in page, page | PROXIED:
        assert not passes("POST", headers) and passes(
            "POST", headers, hosts=[f"https://{OFFICE.upper()}:443/"]
        )
    assert passes("GET", BROWSER | PROXIED, hosts=["*.office.example"])
    assert not passes("POST", {"Origin": SITE}, hosts=["*"])
    assert passes("POST", {"Origin": SITE}, cors=[SITE]) and passes("POST", {"Origin": "null"}, cors=["*"])
