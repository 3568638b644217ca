"""Turns a request's JSON schema, regex, choice or grammar into the right side of a rule in llguidance's Lark."""

import re

from infc.errors import RequestError
from infc.runtime.chat.grammar.lark import quoted
from infc.runtime.chat.grammar.value_rules import INDENTED, json_rule
from infc.runtime.requests.request import Request

_LITERALS = re.compile(r"""(?://|#).*|"(?:\\.|[^"\\\n])*+"?|/(?:\\.|[^/\\\n])++/?""")
"""Lark's comments, strings and regular expressions."""
_GBNF_PARTS = re.compile(r"""#.*|"(?:\\.|[^"\\])*+"?|\[(?:\\.|[^\]\\])*+\]?|\.|[*+?}]\s*+\)""")
"""GBNF's comments, strings and classes, which stay as they are, then a dot, and a repetition that ends a group."""
_MAX_RULES = 1000
"""The time to read GBNF grows with the square of its rules."""


def text_rule(request: Request) -> str:
    from llguidance import regex_to_lark

    if (schema := request.json_schema) is not None:
        options = own if isinstance(own := schema.get("x-guidance"), dict) else {}
        if request.whitespace_pattern is not None:
            options = options | {"whitespace_pattern": request.whitespace_pattern}
        elif options.get("whitespace_flexible") is not False:
            options = INDENTED | options
        return json_rule(schema, options.get("lenient") is not True, options)
    if request.regex is not None:
        return f"/{regex_to_lark(request.regex, 'dw')}/"
    if request.choice is not None:
        return " | ".join(map(quoted, request.choice))
    return f"%lark {{\n{_as_lark(request.grammar or '')}\n}}"


def _as_lark(grammar: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

    if is_lark_syntax(grammar):
        # llguidance cannot take drafts back under the first two, and leaves the third to a sampler of its own.
        if found := re.search(r"\b(stop|max_tokens|temperature)\s*=", _LITERALS.sub("", grammar)):
            raise RequestError(
                f"A grammar's rules cannot have {found[1]}. Use suffix, or the request's own fields."
            )
        return grammar
    if grammar.count("::=") > _MAX_RULES:
        raise RequestError(f"The grammar has over {_MAX_RULES:,} rules. Shorten it.")
    try:
        lark = gbnf_to_lark(_GBNF_PARTS.sub(_rewrite_gbnf_part, grammar))
    except Exception as error:
        raise RequestError(
            f"The grammar is neither GBNF with a root rule nor Lark with a start rule: {str(error)[:200]}."
        ) from None
    if re.findall(r"\b[a-z]\w*", _LITERALS.sub("", lark)) != ["llguidance", "start"]:
        return lark
    # With no recursion, it can be one terminal. Between terminals the lexer is greedy, and GBNF is not.
    return re.sub(r"(?m)^start:", "start: INFC_ROOT\nINFC_ROOT:", lark)


def _rewrite_gbnf_part(found: re.Match[str]) -> str:
    """Works around llguidance, which would keep the dot from line breaks, and drop the brackets of `([0-9]+)?`."""
    part = found[0]
    if part == ".":
        return r'([^\n] | "\n")'
    return f'{part[:-1]} "")' if part[0] in "*+?}" else part
