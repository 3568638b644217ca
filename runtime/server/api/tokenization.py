"""The routes that only use the tokenizer. They speak vLLM's field names and llama.cpp's."""

from contextlib import suppress

from infc.errors import RequestError
from infc.runtime.requests.conversation import Json
from infc.runtime.requests.request import Request, TokenIds
from infc.runtime.server.api.anthropic.messages import messages_request
from infc.runtime.server.api.openai.chat import chat_request
from infc.runtime.server.api.request_builder import RequestBuilder
from infc.runtime.server.fields.body import BodyModel
from infc.runtime.server.fields.parser import Api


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
