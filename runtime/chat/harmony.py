"""The Harmony format of gpt-oss's calls. It is written by hand, since the model does not follow its template.

    <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>{…}<|call|>

The template has the channel after the name. An answer has one call at most, as `<|call|>` is a stop token.
"""

from collections.abc import Callable

from infc.runtime.chat.formats import CallSuffixes, ToolCallFormat, ValueSyntax
from infc.runtime.chat.markup import END, NAME

MARKERS = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|return|>"
RECIPIENT, ANALYSIS = " to=functions", "<|channel|>analysis<|message|>"
ENDS_OF_HEADER = tuple(
    kind + "<|message|>" for kind in ("", " json", "<|constrain|>json", " <|constrain|>json")
)


def is_harmony(turn: str) -> bool:
    return RECIPIENT in turn and "<|channel|>" in turn and "<|message|>" in turn


def call_format(marked: Callable[[str], str]) -> ToolCallFormat:
    channels = "", "<|channel|>commentary", "<|channel|>analysis"
    heads = tuple(NAME + marked(channel + end) for channel in channels for end in ENDS_OF_HEADER)
    return ToolCallFormat(
        (RECIPIENT + ".",), heads, ValueSyntax(), CallSuffixes(ends=(END, "<|call|>" + END))
    )
