"""Checks that an adapter gets the prompts that it was trained on. An artifact has one tokenizer and one template."""

import logging
import re
from collections.abc import Mapping

from tokenizers import Tokenizer

from infc.compiler.frontend.common.imported_model import TextFiles
from infc.compiler.frontend.lora.files import LoraAdapter
from infc.compiler.frontend.text.chat_templates import (
    PROBE_TOOLS,
    PROBE_TURNS,
    stored_templates,
    template_file_in,
)
from infc.errors import InfcError, RequestError
from infc.tokenizer.chat_template import ChatTemplate

_CHATS = PROBE_TURNS[:1], ({"role": "system", "content": "Be brief."}, *PROBE_TURNS, PROBE_TURNS[0])
_WITHOUT_EFFECT = re.compile(
    r"[ \u2581]*|[\W_]*(?:(?:finetune_right_|image_|video_|vision_|fim_)?pad(?:ding|_token|_id)?|\w+_soft_token"
    r"|(?:reserved\w*?|unused|dummy|placeholder|control|special)_?\d+)[\W_]*",
    re.IGNORECASE,
)
"""Padding, spare tokens and the places of pictures are in no prompt. GGUF files spell runs of spaces in another way."""


def check_prompts(adapter: LoraAdapter, text: TextFiles, is_chosen: bool) -> None:
    """Refuse an adapter that was saved with other tokens or another template, unless the user chose one."""
    if text.tokenizer is None:
        return
    _check_added_tokens(adapter, text.tokenizer)
    own = stored_templates(adapter.folder)
    if "default" not in own or _prompts(own, text) == _prompts(text.chat_templates, text):
        return
    problem = f"{adapter.label} was saved with a chat template that writes other prompts than the artifact's."
    if is_chosen:
        logging.getLogger("infc").warning("%s It gets those of --chat-template.", problem)
        return
    model_file = text.folder and template_file_in(text.folder)
    raise InfcError(
        f"{problem} An artifact has one template, so choose it: --chat-template {template_file_in(adapter.folder)} "
        f"for the adapter's{f', or --chat-template {model_file} for the original' if model_file else ''}."
    )


def _prompts(templates: Mapping[str, str], text: TextFiles) -> list[str | None]:
    if not templates:
        return []
    template = ChatTemplate(templates["default"], text.special_tokens, templates.get("tool_use"))

    def render(chat: tuple[dict[str, str], ...], tools: object) -> str | None:
        try:
            prompt = template.render(chat, variables={"tools": tools})
        except RequestError:
            return None
        # A GGUF file's template gets a BOS that its tokenizer would add.
        return prompt.removeprefix(text.special_tokens.get("bos_token", ""))

    return [render(chat, tools) for chat in _CHATS for tools in (None, PROBE_TOOLS)]


def _check_added_tokens(adapter: LoraAdapter, tokenizer: str) -> None:
    """Refuse tokens that the adapter's tokenizer added or renamed. With spare rows, that changes no shape."""
    if not (file := adapter.folder / "tokenizer.json").is_file():
        return
    try:
        added = Tokenizer.from_file(str(file)).get_added_tokens_decoder()
    except Exception as error:
        raise InfcError(f"{file} does not load: {error}. Save it again, or remove it.") from None
    base = Tokenizer.from_str(tokenizer)
    for id, token in sorted(added.items()):
        if not _WITHOUT_EFFECT.fullmatch(token.content) and base.token_to_id(token.content) != id:
            raise InfcError(
                f"{adapter.label} was trained with {token.content!r} as token {id}, which the model's tokenizer "
                "does not have. Compile a copy of the model that has the adapter's tokenizer files."
            )
