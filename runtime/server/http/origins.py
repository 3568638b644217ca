"""Keeps other sites' pages away from requests that carry no key.

A browser lets any page send a request to any address, and names that page in `Origin`. A site can also point its own
name at this server (DNS rebinding), and then only `Host` gives it away.
"""

import ipaddress
import socket
from fnmatch import fnmatchcase
from urllib.parse import urlsplit

from aiohttp import web

from infc.runtime.server.config import ServerConfig
from infc.runtime.server.errors import HttpError

_WEB_SCHEMES = "http", "https", "ftp", "ipfs", "ipns", ""
"""Desktop apps, editors and browser extensions have schemes of their own. The origin `null` has none."""
_APP_HOST = "tauri.localhost"
"""On Windows and Android, an app that is made with Tauri has this origin, with a web scheme."""
_PRIVATE_SUFFIXES = ".localhost", ".local", ".internal", ".lan", ".home.arpa"
"""Nobody can register a name under these, nor one with no dot."""
_PROXY_HEADERS = "Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto", "X-Real-IP"


def host_name(address: str) -> str:
    """The host in a `Host` header, a URL or a bare name. It is empty if there is none."""
    try:
        return (urlsplit(address if "//" in address else f"//{address}").hostname or "").removesuffix(".")
    except ValueError:
        return ""


def _is_address(name: str) -> bool:
    try:
        return bool(ipaddress.ip_address(name))
    except ValueError:
        return False


class OriginPolicy:
    """Decides by a request's `Origin` and `Host` headers whether it may be served, and what CORS allows."""

    def __init__(self, config: ServerConfig, is_loopback: bool) -> None:
        self.cors = {each.rstrip("/").lower() for each in config.cors_origins}
        self._hosts, self._is_loopback = list(map(host_name, config.allowed_hosts)), is_loopback
        self._own_names = socket.gethostname().lower(), config.host.lower()

    def allowed_origin(self, request: web.Request) -> str | None:
        """The value of `Access-Control-Allow-Origin`, for a page that may read responses."""
        origin = request.headers.get("Origin")
        return "*" if origin and "*" in self.cors else origin if origin in self.cors else None

    def check_origin(self, request: web.Request) -> None:
        if not self.allowed_origin(request) and self._is_from_another_site(request):
            raise HttpError(
                403,
                "Pages of other sites may not use this server. Name the site with --cors-origin, or with "
                "--allowed-host if it is a proxy in front of this server.",
            )

    def check_host(self, request: web.Request) -> None:
        name = host_name(request.headers.get("Host", "localhost"))
        is_private = bool(name) and ("." not in name or name.endswith(_PRIVATE_SUFFIXES))
        is_known = name in self._own_names or any(fnmatchcase(name, each) for each in self._hosts)
        if not (is_private or is_known or _is_address(name) or self._is_from_a_program(request)):
            raise HttpError(
                403,
                f"This server has no API keys, and does not know the host name {name[:100]!r}. "
                "If that is its name, give it with --allowed-host.",
            )

    def _is_from_another_site(self, request: web.Request) -> bool:
        headers = request.headers
        origin, site = headers.get("Origin"), headers.get("Sec-Fetch-Site")
        if origin is None:
            # A picture, script, frame or link. Only the chat page may be linked to.
            is_foreign = site in ("cross-site", "same-site") and "*" not in self.cors
            return is_foreign and headers.get("Sec-Fetch-Mode") != "cors" and request.path != "/"
        # A page cannot set this header. Browsers send it only over HTTPS and to loopback.
        if site == "same-origin" or (site == "none" and origin != "null"):
            return False
        scheme, _, authority = origin.lower().rpartition("://")
        if scheme not in _WEB_SCHEMES or authority == _APP_HOST:
            return False
        own = {headers[name].lower() for name in ("Host", "X-Forwarded-Host") if name in headers}
        return not (scheme and (authority in own or host_name(authority) in self._hosts))

    def _is_from_a_program(self, request: web.Request) -> bool:
        """Programs may call a server that is on the network, or behind a proxy, by any name.

        A page's POST always has an `Origin`. Its GET has `Accept-Language`, which it can change but not remove.
        Node.js sends that too, but with `Sec-Fetch-Mode` alone, which no browser does.
        """
        headers = request.headers
        is_shared = not self._is_loopback or any(name in headers for name in _PROXY_HEADERS)
        may_be_a_page = (
            request.method != "POST" and "Accept-Language" in headers and "Sec-Fetch-Mode" not in headers
        )
        return is_shared and not ("Origin" in headers or "Sec-Fetch-Site" in headers or may_be_a_page)
