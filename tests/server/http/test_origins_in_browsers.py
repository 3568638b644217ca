"""What real browsers send for another site's page. The checks of `Origin` and `MonitoredActor` rest on it."""

import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from browsers import DRIVERS, open_browser
from infc.runtime.server.http.origins import OriginPolicy
from support import wait_until

pytestmark = pytest.mark.slow

ATTEMPTS = """
const url = arguments[0], post = {method: "POST", mode: "no-cors", body: '{"prompt": "a"}'};
fetch(url + "/tokenize", post).catch(() => {});
fetch(url + "/detokenize", {...post, referrerPolicy: "no-referrer"}).catch(() => {});
new Image().src = url + "/health";
const frame = Object.assign(document.createElement("iframe"), {sandbox: "allow-scripts"});
frame.srcdoc = `<script>fetch("${url}/v1/completions", ${JSON.stringify(post)})</script>`;
document.body.append(frame);
"""


@pytest.mark.parametrize("name", DRIVERS)
def test_a_page_reaches_no_route_and_cannot_pass_for_a_program(name, server, tmp_path, monkeypatch):
    refused, languages, check = set(), [], OriginPolicy.check_origin

    def watched(origins, request):
        refused.add(request.path)
        if request.path == "/tokenizer_info":
            languages.append("Accept-Language" in request.headers)
        check(origins, request)
        refused.remove(request.path)

    monkeypatch.setattr(OriginPolicy, "check_origin", watched)
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as site,
        open_browser(name, tmp_path) as browser,
    ):
        threading.Thread(target=site.serve_forever, daemon=True).start()
        browser.driver.get(f"http://127.0.0.1:{site.server_port}")
        browser.run(ATTEMPTS, server.url)
        wait_until(lambda: refused == {"/tokenize", "/detokenize", "/health", "/v1/completions"})
        site.shutdown()
        # After DNS rebinding, a page has the server's origin, and may set headers.
        browser.driver.get(server.url)
        for value in "", " ", "*":
            browser.run('fetch("/tokenizer_info", {headers: {"Accept-Language": arguments[0]}})', value)
        wait_until(lambda: len(languages) == 3)
    assert all(languages)
