"""Turns a Lark grammar into a regular expression, so that it can bind a string inside any format of call.

That is possible for a grammar in which no rule refers to itself, such as Codex's for patches.
"""

import json
import re

_MAX_LENGTH = 20_000
_MAX_DEPTH = 32
_DEFINITION = re.compile(r"[?!]*(\w+)(?:\.-?\d+)?\s*:(.*)")
_TOKEN = re.compile(
    r"""\s*(?:
        (?P<skipped>(?://|\#).*|->\s*\w+)
      | (?P<range>"\w"\s*\.\.\s*"\w")
      | (?P<text>"(?:[^"\\]|\\.)*")(?P<text_flags>i?)
      | /(?P<regex>(?:[^/\\]|\\.)+)/(?P<flags>[imsx]*)
      | ~\s*(?P<low>\d+)(?:\s*\.\.\s*(?P<high>\d+))?
      | (?P<repeat>[?*+]|\{\d+(?:,\d*)?\})
      | (?P<sign>[|()\[\]])
      | (?P<name>\w+)
      | (?P<unknown>\S)
    )""",
    re.VERBOSE,
)
_SIGNS = {"|": "|", "(": "(?:", ")": ")", "[": "(?:(?:", "]": ")?)"}
_FLOAT = r"[0-9]+[eE][+-]?[0-9]+|(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "FLOAT": _FLOAT,
    "NUMBER": f"{_FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"',
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z0-9_]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
}
"""The terminals of Lark's `common` module."""


def lark_pattern(grammar: str) -> str | None:
    """The regex. It is None if the grammar is recursive or too large, or has more than rules, terminals and imports."""
    try:
        return _LarkConverter(grammar).pattern("start", 0) if len(grammar) <= _MAX_LENGTH else None
    except ValueError:
        return None


class _LarkConverter:
    def __init__(self, grammar: str) -> None:
        self._lines: dict[str, list[str]] = {}
        self._patterns: dict[str, str] = {}
        ignored = []
        lines: list[str] | None = None
        for line in filter(None, map(str.strip, grammar.split("\n"))):
            if found := _DEFINITION.match(line):
                lines = self._lines[found[1]] = [found[2]]
            elif line.startswith("|") and lines:
                lines.append(line)
            elif line.startswith("%ignore"):
                ignored.append(line.removeprefix("%ignore"))
            elif line.startswith("%import common"):
                names = _COMMON.keys() & re.findall(r"\w+", line)
                self._patterns |= {name: _COMMON[name] for name in names}
            elif not line.startswith(("//", "#")):
                raise ValueError(f"unknown directive: {line}")
        self._gap = ""
        if ignored:
            self._gap = f"(?:{'|'.join(self._expression([each], False, 0) for each in ignored)})*"

    def pattern(self, name: str, depth: int) -> str:
        if name not in self._patterns:
            if name not in self._lines or depth > _MAX_DEPTH:
                raise ValueError(f"undefined or recursive rule: {name}")
            self._patterns[name] = self._expression(self._lines[name], not name.isupper(), depth)
        return self._patterns[name] if depth else f"{self._gap}(?:{self._patterns[name]})"

    def _expression(self, lines: list[str], is_rule: bool, depth: int) -> str:
        """In a rule, what the grammar ignores may follow each terminal."""
        pattern, gap = "", self._gap * is_rule
        for token in (token for line in lines for token in _TOKEN.finditer(line)):
            if name := token["name"]:
                pattern += f"(?:(?:{self.pattern(name, depth + 1)}){gap * name.isupper()})"
            elif (terminal := _terminal(token)) is not None:
                pattern += f"(?:{terminal}{gap})"
            elif token["low"]:
                pattern += f"{{{token['low']},{token['high'] or token['low']}}}"
            elif not token["skipped"]:
                pattern += token["repeat"] or _SIGNS.get(token["sign"], "")
            if token["unknown"] or len(pattern) > _MAX_LENGTH:
                raise ValueError(f"unknown sign, or too long at: {token[0]}")
        return pattern


def _terminal(token: re.Match[str]) -> str | None:
    if token["range"]:
        return f"[{token['range'][1]}-{token['range'][-2]}]"
    if token["text"]:
        escaped = re.sub(r"[\\.+*?()|\[\]{}^$]", r"\\\g<0>", json.loads(token["text"]))
        return f"(?{token['text_flags']}:{escaped})".replace("\n", r"\n").replace("\r", r"\r")
    if token["regex"]:
        regex = re.sub(r"\\(.)", lambda found: "/" if found[1] == "/" else found[0], token["regex"])
        return f"(?{token['flags']}:{regex})"
    return None
