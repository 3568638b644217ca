"""The functions that routes call. Each takes the server and the HTTP request, or a body if `computing` wraps it."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import UTC, datetime
from importlib import resources
from secrets import token_hex

from aiohttp import web

from infc.errors import InfcError, RequestError
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.request import Request, TokenIds
from infc.runtime.server.api.chat import chat_request
from infc.runtime.server.api.handler import ApiHandler
from infc.runtime.server.api.messages import messages_request
from infc.runtime.server.api.request_builder import RequestBuilder, served_name
from infc.runtime.server.app import Server
from infc.runtime.server.errors import HttpError, redact
from infc.runtime.server.fields.parser import Api, BodyModel
from infc.runtime.server.http.middleware import CONTEXT, Endpoint
from infc.runtime.server.http.response_writer import ResponseWriter
from infc.runtime.server.monitoring import key_metrics, server_metrics

_PAGE = resources.files(__package__).joinpath("page.html").read_text("utf-8")
_PAGE_POLICY = (
    "default-src 'none'; script-src 'nonce-{0}'; style-src 'nonce-{0}'; connect-src 'self'; img-src data:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)


def generating(handler_type: type[ApiHandler]) -> Endpoint:
    """An endpoint that runs the model for an API, within the caps of the request's key."""

    async def generate(server: Server, request: web.Request) -> web.StreamResponse:
        context, engine = CONTEXT.get(), server.engine.client
        with server.open_request():
            handler = await server.parse_body(request, handler_type)
            if context.interruption:
                raise context.interruption
            context.writer = ResponseWriter(engine, handler, server.body_limiter, context.memory)
            account, share = context.account, server.config.keyring.share_of(engine.max_open)
            with account.admit(handler.states) if account else nullcontext():
                # A full queue still takes a key that is within its share, as a key's only request always is.
                is_within_share = account is not None and account.num_open <= max(share, handler.num_choices)
                return await context.writer.run(request, is_within_share)

    return generate


def computing(compute: Callable[[Json, RequestBuilder], Json]) -> Endpoint:
    """An endpoint that turns a JSON body into a JSON response on a worker thread, without running the model."""

    async def respond(server: Server, request: web.Request) -> web.Response:
        return web.json_response(await server.parse_body(request, compute))

    return respond


def refusing(message: str) -> Endpoint:
    """An endpoint for a route of another server, which says why this one lacks it."""

    async def refuse(server: Server, request: web.Request) -> web.Response:
        raise HttpError(404, message)

    return refuse


async def health(server: Server, request: web.Request) -> web.Response:
    server.refuse_if_draining()
    try:
        await server.health.check()
    except InfcError as error:
        if (context := CONTEXT.get()).account or not server.config.keyring.is_required:
            raise
        context.error = redact(error)
        raise InfcError(
            "The server is not healthy. Its log says why, as does this route with a key."
        ) from None
    return web.json_response({"status": "ok"})


async def metrics(server: Server, request: web.Request) -> web.Response:
    if (account := CONTEXT.get().account) and not server.config.keyring.may_see_all(account):
        body = key_metrics(account.usage)
    else:
        statistics = await asyncio.wrap_future(server.engine.client.statistics())
        body = server_metrics(statistics, server.middleware.responses)
    return web.Response(body=body, headers={"Content-Type": "text/plain; version=0.0.4; charset=utf-8"})


async def chat_page(server: Server, request: web.Request) -> web.Response:
    nonce = token_hex(16)
    policy = {"Content-Security-Policy": _PAGE_POLICY.format(nonce)}
    return web.Response(text=_PAGE.replace("NONCE", nonce), content_type="text/html", headers=policy)


async def tokenizer_info(server: Server, request: web.Request) -> web.Response:
    template = server.engine.processor.codec.template_source
    return web.json_response({**server.engine.model.special_tokens, "chat_template": template})


async def list_models(server: Server, request: web.Request) -> web.Response:
    names = server.model_name, *server.engine.model.adapters
    cards = [_model_card(server, name) for name in names]
    return web.json_response(
        {"object": "list", "data": cards, "has_more": False, "first_id": names[0], "last_id": names[-1]}
    )


async def get_model(server: Server, request: web.Request) -> web.Response:
    name = served_name(request.match_info["name"], server.model_name, server.engine.model)
    return web.json_response(_model_card(server, name))


def _model_card(server: Server, name: str) -> Json:
    """Describes a model with OpenAI's fields, then Anthropic's, then each name that clients know its context by."""
    return {
        "id": name,
        "object": "model",
        "created": server.start_time,
        "owned_by": "infc",
        **({} if name == server.model_name else {"parent": server.model_name}),
        "type": "model",
        "display_name": name,
        "created_at": datetime.fromtimestamp(server.start_time, UTC).isoformat(),
        "lifecycle": "active",
        **dict.fromkeys(("max_model_len", "context_length", "max_input_tokens"), server.engine.max_context),
    }


class _TokenizeRequest(BodyModel):
    prompt: str | None = None
    content: str | None = None
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False


class _DetokenizeRequest(BodyModel):
    tokens: TokenIds
    skip_special_tokens: bool = False


def _tokens(request: Request, builder: RequestBuilder) -> list[int]:
    return builder.processor.tokenize(request, builder.processor.max_counted_tokens).tokens


def tokenize(body: Json, builder: RequestBuilder) -> Json:
    """Tokenises a text or a conversation. This and `detokenize` take vLLM's field names and llama.cpp's."""
    parsed, codec = _TokenizeRequest.parse(body), builder.processor.codec
    if sum(body.get(name) is not None for name in ("prompt", "content", "messages")) != 1:
        raise RequestError("Invalid request: give one of prompt, content and messages.")
    if not parsed.parse_special:
        raise RequestError(
            "parse_special cannot be false. Only in messages is a control token's spelling text."
        )
    if (text := parsed.content if parsed.prompt is None else parsed.prompt) is None:
        builder.read_fields(body, Api.CHAT)
        tokens = _tokens(chat_request(body, builder), builder)
    else:
        builder.read_fields(body, Api.COMPLETIONS)
        tokens = _tokens(builder.build(prompt=text, add_special_tokens=parsed.prompt is not None), builder)
    response: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": builder.processor.max_context}
    if parsed.return_token_strs:
        response["token_strs"] = list(map(codec.tokenizer.id_to_token, tokens))
    if parsed.with_pieces:
        response["tokens"] = [{"id": token, "piece": _piece(codec.token_bytes(token))} for token in tokens]
    return response


def _piece(data: bytes) -> str | list[int]:
    """A token's text. As in llama.cpp, a part of a character is a list of bytes instead."""
    with suppress(UnicodeDecodeError):
        return data.decode()
    return list(data)


def detokenize(body: Json, builder: RequestBuilder) -> Json:
    parsed, processor = _DetokenizeRequest.parse(body), builder.processor
    if len(tokens := parsed.tokens) > processor.max_counted_tokens:
        raise RequestError(
            f"The request has {len(tokens):,} tokens, and the limit is {processor.max_counted_tokens:,}. Split it."
        )
    processor.check_tokens(tokens, "tokens")
    skipped = set(processor.codec.control_tokens.values()) if parsed.skip_special_tokens else ()
    text = processor.codec.decode([token for token in tokens if token not in skipped])
    return {"prompt": text, "content": text}


def count_tokens(body: Json, builder: RequestBuilder) -> Json:
    builder.read_fields(body, Api.MESSAGES)
    return {"input_tokens": len(_tokens(messages_request(body, builder), builder))}
