"""A schema's `pattern` is searched for, as JSON Schema says. Python's `re.search` is the reference."""

import json
import random
import re
from functools import cache
from itertools import product

import pytest

import channel_forms
from channel_forms import Q
from infc.errors import RequestError
from infc.runtime.chat.regexes import whole_match
from written_turns import Model

PLACES = {
    "xml": "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>",
    "hermes": '<tool_call>\n{{"name": "f", "arguments": {{"a": "{}"}}}}\n</tool_call>',
    "gemma-4": f"<|tool_call>call:f{{{{a:{Q}{{}}{Q}}}}}<tool_call|>",
    "response_format": '{{"a": "{}"}}',
}


@cache
def model(place):
    controls = ["<|tool_call>", "<tool_call|>", Q]
    return Model(channel_forms.TEMPLATES.get(place, channel_forms.TEMPLATES["hermes"]), controls=controls)


def is_allowed(place, value, text, keyword="pattern"):
    schema = {
        "type": "object",
        "properties": {"a": {"type": "string", keyword: value}},
        "required": ["a"],
    }
    fields = {"tools": [{"name": "f", "parameters": schema, "strict": True}], "tool_choice": "required"}
    if place == "response_format":
        fields = {"tools": [], "json_schema": schema}
    try:
        whole = model(place).answer(PLACES[place].format(text) + "<end>", reasoning=False, **fields)
    except AssertionError:
        return False
    assert json.loads(whole.text or whole.tool_calls[0].arguments) == {"a": text}
    return True


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("pattern", "texts"),
    [
        (r"(^\d+$)", ["12", "a12", "12a"]),
        ("^yes|no$", ["yes, so", "oh no", "oh yes", "nope"]),
        ("b+c", ["abcd", "ac"]),
        (r"^(\w+(,|$))+$", ["a,b", "a,,"]),
        (r"a\$", ["a$b", "a"]),
    ],
)
def test_a_pattern_means_the_same_in_every_format(place, pattern, texts):
    assert [is_allowed(place, pattern, text) for text in texts] == [
        bool(re.search(pattern, text)) for text in texts
    ]


@pytest.mark.parametrize("place", ["xml", "response_format"])
def test_javascripts_classes_are_understood(place):
    assert is_allowed(place, r"^[\w-.]+[^]$", "a-.!") and not is_allowed(place, r"^[\w-.]+[^]$", "a!!")


FORMATS = {
    "date": (["2024-02-29", "2000-02-29", "1999-12-31"], ["2023-02-29", "1900-02-29", "2024-04-31", "soon"]),
    "time": (["23:59:01.5+02:00"], ["24:00:00Z", "12:00:00"]),
    "date-time": (["2024-06-30T08:00:00Z"], ["2024-06-30"]),
    "duration": (["P1Y2M3DT4H", "PT5M", "P2W"], ["P", "PT", "P1H"]),
    "email": (["a.b+c@d-e.example"], ["a..b@c.example", "a"]),
    "hostname": (["a-1.example"], ["-a.example"]),
    "ipv4": (["10.0.255.1"], ["10.0.256.1", "10.0.01.1"]),
    "ipv6": (["::", "fe80::1:2", "1:2:3:4:5:6:7:8"], ["1::2::3", "1:2:3:4:5:6:7", "1:2:3:4::5:6:7:8"]),
    "uuid": (["123e4567-e89b-12d3-a456-426614174000"], ["123e4567"]),
}
"""Valid and invalid texts, by the RFCs that JSON Schema names."""


@pytest.mark.parametrize("place", ["xml", "gemma-4"])
def test_a_strict_string_that_is_not_json_keeps_to_its_format(place):
    for name, (valid, invalid) in FORMATS.items():
        assert [text for text in valid + invalid if is_allowed(place, name, text, "format")] == valid
    with pytest.raises(RequestError, match="the format 'iri'"):
        is_allowed(place, "iri", "a", "format")


def random_pattern(rng, depth=0):
    def item():
        atom = rng.choice(["a", "b", "[^a]", "^", "$", "group" if depth < 2 else "a"])
        if atom in "^$":
            return atom
        atom = f"({random_pattern(rng, depth + 1)})" if atom == "group" else atom
        return atom + rng.choice(["", "", "?", "*", "+", "{2}", "{0,3}?"])

    return "|".join("".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))


def test_anchors_anywhere_in_a_pattern_keep_their_meaning():
    texts = ["".join(letters) for length in range(5) for letters in product("ab", repeat=length)]
    for pattern in (random_pattern(random.Random(seed)) for seed in range(300)):
        whole = re.compile(whole_match(pattern))
        assert list(filter(whole.fullmatch, texts)) == list(filter(re.compile(pattern).search, texts)), (
            pattern
        )


@pytest.mark.parametrize(
    "pattern", ["(a", "a)", "(" * 5000 + ")" * 5000, "(" * 30 + "^a|b$|c" + ")+" * 30], ids=range(4)
)
def test_a_malformed_or_huge_pattern_is_refused(pattern):
    with pytest.raises(RequestError, match="Invalid schema or pattern"):
        whole_match(pattern)
