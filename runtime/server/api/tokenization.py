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


class _Text(BodyModel):
    prompt: str | None = None
    content: str | None = None
    parse_special: bool = True
    with_pieces: bool = False
    return_token_strs: bool = False


class _Tokens(BodyModel):
    tokens: TokenIds
    skip_special_tokens: bool = False


def _tokens(request: Request, desk: RequestBuilder) -> list[int]:
    return desk.setting.tokenize(request, desk.setting.max_counted_tokens).tokens


def tokenize(body: Json, desk: RequestBuilder) -> Json:
    asked, codec = _Text.parse(body), desk.setting.codec
    if sum(body.get(name) is not None for name in ("prompt", "content", "messages")) != 1:
        raise RequestError("Invalid request: give one of prompt, content and messages.")
    if not asked.parse_special:
        raise RequestError(
            "parse_special cannot be false. Only in messages is a control token's spelling text."
        )
    if (text := asked.content if asked.prompt is None else asked.prompt) is None:
        desk.read(body, Api.CHAT)
        tokens = _tokens(chat_request(body, desk), desk)
    else:
        desk.read(body, Api.COMPLETIONS)
        tokens = _tokens(desk.request(prompt=text, add_special_tokens=asked.prompt is not None), desk)
    answer: Json = {"tokens": tokens, "count": len(tokens), "max_model_len": desk.setting.max_context}
    if asked.return_token_strs:
        answer["token_strs"] = list(map(codec.tokenizer.id_to_token, tokens))
    if asked.with_pieces:
        answer["tokens"] = [{"id": token, "piece": _piece(codec.token_bytes(token))} for token in tokens]
    return answer


def _piece(data: bytes) -> str | list[int]:
    """As in llama.cpp, a part of a character is a list of bytes."""
    with suppress(UnicodeDecodeError):
        return data.decode()
    return list(data)


def detokenize(body: Json, desk: RequestBuilder) -> Json:
    asked, setting = _Tokens.parse(body), desk.setting
    if len(tokens := asked.tokens) > setting.max_counted_tokens:
        raise RequestError(
            f"The request has {len(tokens):,} tokens, and the limit is {setting.max_counted_tokens:,}. Split it."
        )
    setting.check_tokens(tokens, "tokens")
    skipped = set(setting.codec.control_tokens.values()) if asked.skip_special_tokens else ()
    text = setting.codec.decode([token for token in tokens if token not in skipped])
    return {"prompt": text, "content": text}


def count_tokens(body: Json, desk: RequestBuilder) -> Json:
    desk.read(body, Api.MESSAGES)
    return {"input_tokens": len(_tokens(messages_request(body, desk), desk))}
