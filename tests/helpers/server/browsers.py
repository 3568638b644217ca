"""Headless Firefox and Chromium, and a proxy that stands between them and a server."""

import http.client
import json
import os
import re
import shutil
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

DRIVERS = {"firefox": "geckodriver", "chromium": "chromedriver"}
_CHROMIUM_FLAGS = [
    *("--headless", "--disable-gpu", "--disable-dev-shm-usage", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--disable-quic", "--no-proxy-server"),
    # Starting processes is most of a test's cost.
    *("--renderer-process-limit=1", "--disable-site-isolation-trials", "--disable-software-rasterizer"),
    "--disable-features=BackForwardCache,SpareRendererForSitePerProcess",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    # Chromium's sandbox does not start as root, which is how CI runs.
    *["--no-sandbox"] * (os.geteuid() == 0),
]
# geckodriver itself switches off updates, telemetry and the like.
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.trr.mode": 5,
    "network.proxy.type": 0,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "dom.ipc.keepProcessesAlive.web": 1,
    "fission.autostart": False,
}
_PRELUDE = """
    window.errors = [];
    for (const kind of ["error", "unhandledrejection", "securitypolicyviolation"])
        addEventListener(kind, event => errors.push(String(event.message ?? event.reason ?? event.blockedURI)));
    window.skipped = 0;
    { const start = Date.now(), every = setInterval;
      Date.now = () => start + 1000 * skipped;
      window.setInterval = (tick, milliseconds) => every(tick, milliseconds / 5); }
"""
"""It runs before the page's own script. The page's clock then moves only when a test moves it."""


@contextmanager
def open_browser(name, home):
    """Selenium is given both programs, so it downloads nothing and sends no statistics."""
    program, driver = shutil.which(name), shutil.which(DRIVERS[name])
    if not (program and driver):
        pytest.skip(f"It needs {name} and {DRIVERS[name]} on the path.")
    environment = {"HOME": str(home), "PATH": os.environ["PATH"], "MOZ_CRASHREPORTER_DISABLE": "1"}
    if name == "firefox":
        kind, options, service = webdriver.Firefox, webdriver.FirefoxOptions(), webdriver.FirefoxService
        options.add_argument("--headless")
        options.preferences.update(_FIREFOX_PREFERENCES)
    else:
        kind, options, service = webdriver.Chrome, webdriver.ChromeOptions(), webdriver.ChromeService
        options.arguments.extend(_CHROMIUM_FLAGS)
    options.binary_location = program
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in ("SE_OFFLINE", "true"), ("SE_AVOID_STATS", "true"), ("no_proxy", "*"):
            patch.setenv(variable, value)
        started = kind(options=options, service=service(driver, env=environment))
    with started:
        started.set_window_size(1100, 700)
        yield Browser(started)


class Browser:
    def __init__(self, driver):
        self.driver, self.run = driver, driver.execute_script

    def find(self, selector):
        return self.driver.find_element(By.CSS_SELECTOR, selector)

    def texts(self, selector):
        return self.run(
            "return [...document.querySelectorAll(arguments[0])].map(e => e.textContent)", selector
        )

    def value(self, selector):
        return self.find(selector).get_property("value")

    def wait_until(self, condition):
        WebDriverWait(self.driver, 60, poll_frequency=0.05).until(lambda driver: condition())

    def wait_for(self, selector, phrase):
        self.wait_until(lambda: any(phrase in text for text in self.texts(selector)))

    def enter(self, selector, text):
        """As if the text were pasted, which is quicker than typing it, and Enter pressed."""
        self.run("document.querySelector(arguments[0]).value = arguments[1]", selector, text)
        self.find(selector).send_keys(webdriver.Keys.ENTER)

    def is_in_view(self, selector):
        """Whether the middle of the last such element is on the screen, with nothing over it."""
        return self.run(
            """const wanted = [...document.querySelectorAll(arguments[0])].at(-1), box = wanted.getBoundingClientRect();
            return wanted.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))""",
            selector,
        )


class Proxy(ThreadingHTTPServer):
    """It serves `upstream` under /llm, and can hold, cut or replace an answer."""

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.upstream, self.url = urlsplit(upstream).netloc, f"http://127.0.0.1:{self.server_port}/llm"
        self.prelude, self.chats = _PRELUDE, []
        self.answers = {}
        """By route, a function that gives the status and body in the server's place, or None for a network error."""
        self.hold_at, self.hang_up = None, threading.Event()
        """A stream stops before the first line that has these bytes, and ends once the event is set."""

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.hang_up.set()
        self.shutdown()
        self.server_close()


class _Relay(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy, route = self.server, self.path.removeprefix("/llm") or "/"
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if body:
            proxy.chats.append(json.loads(body))
        with suppress(ConnectionError):
            if not self.path.startswith("/llm"):
                self.send_error(404)
            elif route not in proxy.answers:
                self._relay(route, body)
            elif answer := proxy.answers[route]():
                self._send(answer[0], [("Content-Type", "text/html")], answer[1:])
            else:
                # This fails as a lost connection does, after which a browser would send the request again.
                self._send(200, [("Content-Encoding", "gzip")], [b"This is not gzip."])

    do_POST = do_GET

    def _relay(self, route, body):
        connection = http.client.HTTPConnection(self.server.upstream, timeout=60)
        connection.request(self.command, route, body, dict(self.headers))
        with connection.getresponse() as response:
            headers = [each for each in response.getheaders() if each[0].startswith("Content-")]
            self._send(response.status, [each for each in headers if each[0] != "Content-Length"], response)
        connection.close()

    def _send(self, status, headers, lines):
        self.send_response(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        for line in lines:
            if self.server.hold_at and self.command == "POST" and self.server.hold_at in line:
                self.server.hang_up.wait(60)
                return
            if script := re.match(rb'<script nonce="\w+"', line):
                self.wfile.write(script[0] + f">{self.server.prelude}</script>".encode())
            self.wfile.write(line)

    def log_message(self, *arguments):
        pass
