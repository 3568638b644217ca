"""Turns the parts of a message's content, in any API's format, into the text that the model reads.

A part that has no text, such as a picture, becomes a note in square brackets that says what was there.
"""

import base64
import json
import re
import time
from functools import partial
from typing import Any
from urllib.parse import unquote_to_bytes

from infc.errors import RequestError
from infc.runtime.chat.rendering.pdf import REQUEST_SECONDS, PdfCache, UnreadableFile
from infc.runtime.requests.client_text import TEXT_TYPES, UnknownNameError, joined, whole_characters
from infc.runtime.requests.conversation import Json
from infc.utils.text import decode_text

_ENCRYPTED_TEXT = "[Encrypted text that this server cannot read.]"
ENCRYPTED_REASONING = "[Encrypted reasoning that this server cannot read.]"
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "input_image", "image_embeds", "computer_screenshot"), "image"),
    **dict.fromkeys(("audio", "audio_url", "input_audio"), "audio"),
    **dict.fromkeys(("video", "video_url", "input_video", "input_video_reference"), "video"),
}
_BOOKKEEPING = "cache_control", "prompt_cache_breakpoint"
_CIPHERTEXT = re.compile(r"[A-Za-z0-9+/_-]{64,}={0,2}")
_DATA_URL = re.compile(r"data:([^,;]{0,100})[^,]{0,200}?(;base64)?,")
_MAX_ADDRESS_LENGTH = 500


def summary_note(summary: str) -> str:
    return f"[A summary of the conversation so far:]\n{summary}"


def readable(value: Any) -> Any:
    """A JSON value without the ciphertext and the encoded files in it, which mean nothing to a model."""
    if isinstance(value, list):
        return list(map(readable, value))
    if isinstance(value, dict):
        return {
            name: "[encrypted]" if str(name).startswith("encrypted_") else readable(each)
            for name, each in value.items()
            if name not in _BOOKKEEPING
        } | ({"data": "[encoded data]"} if value.get("type") == "base64" else {})
    if isinstance(value, str) and (found := _DATA_URL.match(value)) and found[2]:
        return f"[{found[1]} data that this model cannot read]"
    return value


def as_json(value: Any) -> str:
    return json.dumps(readable(value), ensure_ascii=False, default=str)


class ContentReader:
    """Reads the contents of one request."""

    def __init__(self, pdfs: PdfCache, tenant: str | None) -> None:
        self._pdf_text = partial(pdfs.text, tenant=tenant, deadline=time.monotonic() + REQUEST_SECONDS)

    def text(self, content: Any, is_new: bool = False) -> str:
        """A content's text. In a message that `is_new`, a part that the model cannot read is an error, not a note."""
        parts = content if isinstance(content, list) else [content or ""]
        return whole_characters(joined(self._part(part, is_new) for part in parts))

    def _part(self, part: Any, is_new: bool) -> str:
        match part:
            case str():
                return part
            case {"type": kind, "text": str(text)} if kind in TEXT_TYPES:
                return text
            case {"type": "refusal", "refusal": str(text)}:
                return text
            case {"type": str(kind)} if kind in _MEDIA:
                medium = _MEDIA[kind]
                if is_new:
                    raise _unreadable_error(
                        medium, f"{kind} content is not supported, as this model reads only text"
                    )
                return f"[{medium.capitalize()}{_address_of(part)} left out: this model reads only text.]"
            case (
                {"type": "document", "source": dict()}
                | {"type": "file", "file": dict()}
                | {"type": "input_file" | "container_upload"}
            ):
                return self._document(part, is_new)
            case {"type": "search_result", "content": content}:
                return tagged("search_result", self.text(content), part, "title", "source")
            case {"type": "web_fetch_result", "content": content}:
                return tagged("web_page", self.text(content), part, "url", "retrieved_at")
            case {"type": "agent_message", "content": content}:
                return tagged("agent_message", self.text(content), part, "author", "recipient")
            case {"type": "encrypted_content", "encrypted_content": str(text)}:
                # Codex sends what the model wrote in this field, and counts on the server to have encrypted it.
                return _ENCRYPTED_TEXT if _CIPHERTEXT.fullmatch(text) else text
            case {"type": kind} if is_new:
                message = "Invalid request: {} content is not supported. Send text or a document."
                raise UnknownNameError(message, str(kind)[:40])
        return as_json(part)

    def _document(self, part: Json, is_new: bool) -> str:
        fields = part | part["file"] if isinstance(part.get("file"), dict) else part
        try:
            text = self._document_text(fields)
        except UnreadableFile as error:
            if is_new:
                cause = f"{part['type']} content could not be read, as {error}"
                raise _unreadable_error(error.subject, cause) from None
            text = f"[The {error.subject}{_address_of(fields)} is left out, as {error}.]"
        return tagged("document", text, fields, "title", "filename", "context")

    def _document_text(self, fields: Json) -> str:
        match fields:
            case {"source": {"type": "text", "data": str(text)}}:
                return text
            case {"source": {"type": "content", "content": content}}:
                return self.text(content)
            case {"source": {"type": "base64", "data": str(data)}} | {"file_data": str(data)}:
                return self._file_text(_decoded(data))
        raise UnreadableFile("file", "this server fetches and stores no files")

    def _file_text(self, data: bytes) -> str:
        if b"%PDF-" in data[:1024]:
            return self._pdf_text(data)
        try:
            return decode_text(
                data.decode("utf-16").encode() if data[:2] in (b"\xff\xfe", b"\xfe\xff") else data
            )
        except UnicodeError:
            raise UnreadableFile("file", "it is neither a PDF nor text in UTF-8") from None


def _unreadable_error(subject: str, cause: str) -> RequestError:
    # Claude Code looks for the first words, and then takes the part out of its history.
    return RequestError(
        f"Could not process {subject}: {cause}. Send the message without it, or send its text."
    )


def _decoded(data: str) -> bytes:
    """The bytes of a data URL, or of bare base64."""
    found = _DATA_URL.match(data)
    payload = data[found.end() :] if found else data
    try:
        if found and not found[2]:
            return unquote_to_bytes(payload)
        return base64.b64decode("".join(payload.split()), validate=True)
    except ValueError:
        raise UnreadableFile("file", "its data is not base64") from None


def _address_of(part: Json) -> str:
    """The URL or id by which a part names its file, in parentheses."""
    for holder in part, *(each for each in part.values() if isinstance(each, dict)):
        for name in "url", "image_url", "audio_url", "file_url", "file_id":
            address = own if isinstance(own := holder.get(name), str) else ""
            if 0 < len(address) <= _MAX_ADDRESS_LENGTH and not address.startswith("data:"):
                return f" ({address})"
    return ""


def tagged(tag: str, text: str, fields: Json | None = None, *names: str) -> str:
    """The text inside an XML tag, whose attributes are the fields with these names."""
    attributes = "".join(f" {name}={as_json(fields[name])}" for name in names if fields and fields.get(name))
    return f"<{tag}{attributes}>\n{text}\n</{tag}>"
