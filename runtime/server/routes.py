"""The table of routes. Each line gets the server's keys, limits, log and metrics unless it opts out."""

from infc.runtime.server import endpoints
from infc.runtime.server.api.chat import ChatHandler
from infc.runtime.server.api.completions import CompletionsHandler
from infc.runtime.server.api.messages import MessagesHandler
from infc.runtime.server.api.responses import ResponsesHandler
from infc.runtime.server.endpoints import computing, generating, refusing
from infc.runtime.server.http.middleware import ApiRoute

_NO_EMBEDDINGS = "Embeddings are not supported. This server only writes text."

ROUTES = (
    ApiRoute("POST", "/v1/chat/completions", generating(ChatHandler)),
    ApiRoute("POST", "/v1/completions", generating(CompletionsHandler)),
    ApiRoute("POST", "/v1/responses", generating(ResponsesHandler)),
    ApiRoute("POST", "/v1/messages", generating(MessagesHandler)),
    ApiRoute("POST", "/v1/messages/count_tokens", computing(endpoints.count_tokens), is_listed=False),
    ApiRoute("GET", "/v1/models", endpoints.list_models),
    ApiRoute("GET", "/v1/models/{name:.+}", endpoints.get_model, is_listed=False),
    ApiRoute("POST", "/tokenize", computing(endpoints.tokenize)),
    ApiRoute("POST", "/detokenize", computing(endpoints.detokenize)),
    ApiRoute("GET", "/tokenizer_info", endpoints.tokenizer_info, is_listed=False),
    ApiRoute("GET", "/metrics", endpoints.metrics, logs_success=False),
    ApiRoute("GET", "/health", endpoints.health, needs_key=False, logs_success=False),
    ApiRoute("GET", "/", endpoints.chat_page, needs_key=False, is_listed=False),
    ApiRoute("POST", "/v1/embeddings", refusing(_NO_EMBEDDINGS), is_listed=False),
    ApiRoute("*", "/v1/responses/{id:.+}", refusing("Stored responses are not supported."), is_listed=False),
)
