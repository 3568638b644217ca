"""How a model writes its answers, and how its template takes messages and tools. `analyze_template` finds it."""

import json
from dataclasses import dataclass

from infc.errors import RequestError
from infc.runtime.chat.formats.markup import CONTROL, marked
from infc.runtime.chat.formats.messages import MessageFormat
from infc.runtime.chat.formats.output import ContentTags, ReasoningTags, ToolCallFormat
from infc.runtime.requests.conversation import SYSTEM_ROLES, Json
from infc.runtime.requests.text_parts import paragraphs

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
_TOOL_PROMPT = """You can call these functions, which are described in JSON:
<tools>
{}
</tools>

To call one, write its name and arguments like this:
{}"""


@dataclass(frozen=True)
class ChatFormat:
    """All that the analysis of a model's templates has found."""

    call_format: ToolCallFormat | None
    """It is None if the model has a way of its own to call tools, which could not be derived."""
    reasoning: ReasoningTags | None
    content_tags: ContentTags
    message_format: MessageFormat
    knows_tools: bool
    """Whether the template lists tools or writes calls."""
    example: str | None
    """A call in the model's format. It is set if the template does not list tools, so that infc has to."""
    controls: tuple[tuple[str, int], ...]
    """The control tokens in the markup, with their ids."""
    is_harmony: bool = False
    efforts: tuple[str, ...] = ()
    """The levels of reasoning effort that the template takes."""

    def marked(self, text: str) -> str:
        """The text with the spellings of the markup's control tokens turned into the tokens."""
        return marked(text, dict(self.controls))

    @property
    def has_channels(self) -> bool:
        """Whether an answer makes no sense as one text, as it is wrapped or its parts lie between control tokens."""
        is_hidden = self.reasoning and CONTROL.search(self.marked(self.reasoning.closer))
        return self.is_harmony or bool(is_hidden or self.content_tags.openers)

    def effort(self, asked: str | None) -> Json:
        """The template's variables for the nearest reasoning effort that the model knows."""
        if not (self.efforts and asked in EFFORTS):
            return {}
        # An effort that is asked for never switches the reasoning off.
        levels = [each for each in self.efforts if each != "none" or asked == "none"] or self.efforts
        nearest = min(levels, key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(asked)))
        return {"reasoning_effort": nearest}

    def with_tool_prompt(self, messages: list[Json], tools: list[Json]) -> list[Json]:
        """Lists the tools in the system message, if the template does not."""
        if tools and not self.call_format:
            raise RequestError(
                "tools are not supported for this model: its chat template has a way of its own to call them, which "
                "infc cannot read. Leave out tools, or compile with a template that writes calls: --chat-template FILE."
            )
        if not (tools and self.example):
            return messages
        listed = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        prompt = _TOOL_PROMPT.format(listed, self.example)
        if messages[0]["role"] not in SYSTEM_ROLES:
            return [{"role": "system", "content": prompt}, *messages]
        return [messages[0] | {"content": paragraphs(messages[0]["content"], prompt)}, *messages[1:]]

    def template_inputs(self, messages: list[Json], tools: list[Json]) -> tuple[list[Json], Json]:
        """The messages and the variables to render the template with."""
        return self.message_format.apply(messages, tools if self.knows_tools else [])
