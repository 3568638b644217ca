"""How a model writes its answers, and what its template needs for tools. derivation.py finds it out."""

import json
from dataclasses import dataclass

from infc.errors import RequestError
from infc.runtime.chat.formats.markup import CONTROL, marked
from infc.runtime.chat.formats.messages import MessageFormat
from infc.runtime.chat.formats.output import ContentTags, ReasoningTags, ToolCallFormat
from infc.runtime.requests.conversation import Json

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_MANUAL = """You can call these functions, which are described in JSON:
<tools>
{}
</tools>

To call one, write its name and arguments like this:
{}"""


@dataclass(frozen=True)
class ChatFormat:
    form: ToolCallFormat | None
    """None if the model has a way of its own to call tools, which could not be derived."""
    reasoning: ReasoningTags | None
    wrappers: ContentTags
    spelling: MessageFormat
    knows_tools: bool
    """Whether the template lists tools or writes calls."""
    example: str | None
    """A call in the model's form, for the manual that a template needs if it does not list the tools."""
    controls: tuple[tuple[str, int], ...]
    """The control tokens in the markup, with their ids."""
    is_harmony: bool = False
    efforts: tuple[str, ...] = ()
    """The levels of reasoning effort that the template takes."""

    def marked(self, text: str) -> str:
        return marked(text, dict(self.controls))

    @property
    def has_channels(self) -> bool:
        """Whether an answer makes no sense as one text, as it is wrapped or its parts lie between control tokens."""
        is_hidden = self.reasoning and CONTROL.search(self.marked(self.reasoning.closer))
        return self.is_harmony or bool(is_hidden or self.wrappers.openers)

    def effort(self, asked: str | None) -> Json:
        """The template's variables for the nearest reasoning effort that the model knows."""
        if not (self.efforts and asked in EFFORTS):
            return {}
        # An effort that is asked for never switches the reasoning off.
        levels = [each for each in self.efforts if each != "none" or asked == "none"] or self.efforts
        return {
            "reasoning_effort": min(levels, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(asked)))
        }

    def with_manual(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """Lists the tools in the system message, if the template does not."""
        if tools and not self.form:
            raise RequestError(
                "tools are not supported for this model: its chat template has a way of its own to call them, which "
                "infc cannot read. Leave out tools, or compile with a template that writes calls: --chat-template FILE."
            )
        if not (tools and self.example):
            return messages
        manual = _MANUAL.format(
            "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools), self.example
        )
        if messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": manual}, *messages]
        system = messages[0]["content"]
        return [messages[0] | {"content": system + "\n\n" * bool(system) + manual}, *messages[1:]]

    def spelled(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], Json]:
        """The messages and the variables to render the template with."""
        return self.spelling.apply(messages, tools if self.knows_tools else [])
