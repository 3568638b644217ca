"""Makes requests to the Hugging Face hub, retries those that fail for a transient reason, and explains the others."""

import logging
import re
import time
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants

from infc.errors import InfcError
from infc.utils.paths import user_path

MAX_WAIT_SECONDS = 330
"""For one request. The hub counts requests in windows of five minutes."""
_BACKOFF_SECONDS = 1, 2, 4, 8, 16
_TRANSIENT_STATUSES = 408, 429, 500, 502, 503, 504
_TRANSIENT_ERRORS = "ReadError", "ReadTimeout", "RemoteProtocolError"
"""Classes of httpx, or of httpx2, whichever the client uses."""
_Result = TypeVar("_Result")


class HubError(InfcError):
    """The hub did not answer or refused access, so a copy in its cache may serve instead."""

    def __init__(self, problem: str, cause: str, is_transient: bool = False) -> None:
        super().__init__(f"{problem}: {cause}")
        self.problem, self.cause, self.is_transient = problem, cause, is_transient


def cache_folder(repository: str) -> Path:
    """The library's `repo_folder_name` raises for a bad name, which only a request should refuse."""
    return user_path(constants.HF_HUB_CACHE).resolve() / f"models--{repository.replace('/', '--')}"


def cached_blob(repository: str, sha256: str) -> Path | None:
    """A large file that was downloaded for any commit."""
    blob = cache_folder(repository) / "blobs" / sha256
    return blob if re.fullmatch("[0-9a-f]{64}", sha256) and blob.is_file() else None


def download(repository: str, commit: str | None, subfolder: str, name: str) -> Path:
    def request() -> str:
        return huggingface_hub.hf_hub_download(repository, name, subfolder=subfolder or None, revision=commit)

    problem = f"The hub did not supply {name} of {repository}"
    return Path(request_with_retries(request, problem, repository, commit))


def request_with_retries(
    request: Callable[[], _Result],
    problem: str,
    repository: str,
    revision: str | None,
    max_wait: float = MAX_WAIT_SECONDS,
) -> _Result:
    """Make a request, with pauses of up to `max_wait` seconds in all. `problem` starts the error's message."""
    # It imports httpx, which a build from local files does not need.
    from huggingface_hub import errors

    pauses = iter(_BACKOFF_SECONDS)
    while True:
        try:
            return request()
        except Exception as error:
            causes: list[BaseException] = [error]
        while causes[-1].__cause__:
            causes.append(causes[-1].__cause__)
        response = next((each.response for each in causes if isinstance(each, errors.HfHubHTTPError)), None)
        cause = _explain(causes, response, repository, revision)
        if isinstance(causes[0], errors.RevisionNotFoundError):
            raise InfcError(f"{problem}: {cause}")
        is_transient = type(causes[0]).__name__ in _TRANSIENT_ERRORS
        if response is not None:
            is_transient = response.status_code in _TRANSIENT_STATUSES
        if not is_transient or (backoff := next(pauses, None)) is None:
            raise HubError(problem, cause)
        if (pause := max(backoff, _retry_after(response))) > max_wait:
            raise HubError(problem, cause, is_transient=True)
        what = "broke off" if response is None else f"answered {response.status_code}"
        logging.getLogger("infc.hub").warning("The hub %s. Trying again in %.0f s.", what, pause)
        time.sleep(pause)
        max_wait -= pause


def _retry_after(response: Any) -> float:
    """The seconds to wait. The hub has a header of its own; proxies and mirrors use Retry-After, or give a date."""
    headers = {} if response is None else response.headers
    if spent := re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", "")):
        return float(spent[1]) + 1
    if (after := headers.get("Retry-After", "").strip()).isdecimal():
        return float(after)
    with suppress(ValueError):
        return parsedate_to_datetime(after).timestamp() - time.time()
    return 0


def _explain(causes: list[BaseException], response: Any, repository: str, revision: str | None) -> str:
    from huggingface_hub import errors

    def has(kind: type) -> bool:
        return any(isinstance(each, kind) for each in causes)

    page, login = f"{constants.ENDPOINT}/{repository}", "run `hf auth login` or set HF_TOKEN"
    if has(errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, and it is not in the cache. Unset that to download it."
    if has(errors.GatedRepoError):
        if response.status_code == 401:
            return f"the model is gated, and no valid token was sent. Accept its licence at {page}, then {login}."
        return f"the model is gated, and your account has no access to it yet. Accept its licence at {page}."
    if has(errors.RevisionNotFoundError):
        return f"{repository} has no branch, tag or commit named {revision}. Check what follows the @."
    if has(errors.RepositoryNotFoundError):
        return f"there is no such model, or it is private. Check the name; for a private model, {login}."
    if response is not None:
        status = response.status_code
        said = " ".join(response.headers.get("X-Error-Message", "").split())[:200]
        wait = f"in {seconds:.0f} seconds" if (seconds := _retry_after(response)) > 0 else "later"
        remedy = {
            **dict.fromkeys(_TRANSIENT_STATUSES, "It is out of service. Try again later."),
            401: f"It does not accept your token: {login}.",
            403: "Check that your token may read this model.",
            429: f"That is its rate limit. Try again {wait}; the limit is higher if you {login}.",
        }.get(status, "Check the name.")
        return f"it answered {status}{f' ({said})' if said else ''}. {remedy}"
    error = causes[0]
    if isinstance(error, OSError) and error.strerror:
        problem = f"{constants.HF_HUB_CACHE} cannot be written ({error.strerror})"
        return f"{problem}. Mend that, or set HF_HUB_CACHE to another folder."
    if isinstance(error, errors.HFValidationError):
        return "that is not a valid name. Give OWNER/NAME."
    said = (str(causes[-1]).strip() or type(causes[-1]).__name__).splitlines()[0]
    return f"the request to {constants.ENDPOINT} failed ({said}). Check the network, and any proxy."
