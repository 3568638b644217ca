"""A seeded generator of chat templates with markers and layouts that no real model has."""

import json
import random
from dataclasses import dataclass

_BRACKETS = (
    ("<{}>", "</{}>"),
    ("<|{}_begin|>", "<|{}_end|>"),
    ("[{}]", "[/{}]"),
    ("<\uff5c{}\u2581on\uff5c>", "<\uff5c{}\u2581off\uff5c>"),
    ("⟦{}⟧", "⟦/{}⟧"),
    ("@@{}@@", "@@/{}@@"),
    ("<<{}>>", "<</{}>>"),
)
_NAME, _ARGUMENTS = "c.function.name", "c.function.arguments"
LAYOUTS = (
    *("object", "name last", "name as key", "indented", "name then JSON", "no empty object"),
    *("key and value", "attributes", "typed attributes", "key as tag", "JSON in tags"),
    *("keywords", "unescaped keywords", "Python dict", "quote markers"),
)


@dataclass(frozen=True)
class MadeUp:
    source: str
    markers: list[str]
    layout: str


def _text(text):
    return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"


def _put(expression):
    return "{{ " + expression + " }}"


def _each_argument(body, between=""):
    separator = f"{{% if not loop.last %}}{_text(between)}{{% endif %}}"
    return f"{{% for k, v in {_ARGUMENTS}.items() %}}{body}{separator}{{% endfor %}}"


def made_up(seed):
    rng, layout, markers = random.Random(seed), LAYOUTS[seed % len(LAYOUTS)], []
    opening, closing = rng.choice(_BRACKETS)

    def word():
        return (
            "".join(rng.choices("bdgkmprstv", k=2))
            + rng.choice("aeiou")
            + rng.choice(["lk", "mb", "nd", "rx"])
        )

    def pair():
        markers.extend([opening.format(name := word()), closing.format(name)])
        return markers[-2:]

    gap, name, arguments = rng.choice(["", "\n"]), _put(_NAME), _put(f"{_ARGUMENTS} | tojson")
    bare, keys, tags = (
        _put("v if v is string else v | tojson"),
        [word() for _ in range(3)],
        [word() for _ in range(2)],
    )
    number = rng.choice(["", "", _put("c.id"), _put("loop.index0")])
    member = f'"{keys[2]}": "{number}", ' if number else ""
    between, is_listed, macro = gap, False, ""
    match layout:
        case "object":
            call, is_listed = (
                f'{_text("{")}{member}"{keys[0]}": "{name}", "{keys[1]}": {arguments}}}',
                rng.random() < 0.5,
            )
        case "name last":
            call = f'{{"{keys[1]}": {arguments}, {member}"{keys[0]}": "{name}"}}'
        case "name as key":
            call, is_listed = f'{{"{name}": {arguments}}}', True
        case "indented":
            call = _put(f'{{"{keys[0]}": {_NAME}, "{keys[1]}": {_ARGUMENTS}}} | tojson(indent=2)')
        case "name then JSON":
            call = f"{word()}.{name}{':' * bool(number)}{number}{pair()[0]}{arguments}"
        case "no empty object":
            call = f"{name}{{% if {_ARGUMENTS} %}}{_text(gap + pair()[0])}{arguments}{{% endif %}}"
        case "key and value":
            (key, after_key), (value, after_value) = pair(), pair()
            call = (
                name
                + _text(gap)
                + _each_argument(
                    f"{key}{_put('k')}{_text(after_key + gap + value)}{bare}{_text(after_value + gap)}"
                )
            )
        case "attributes" | "typed attributes":
            kind = ' text="{{ v is string }}"' if layout == "typed attributes" else ""
            pad = _text(rng.choice(["", "\n"]))
            argument = f'<{tags[1]} name="{_put("k")}"{kind}>{pad}{bare}{pad}</{tags[1]}>{_text(gap)}'
            call = f'<{tags[0]} name="{name}">{_text(gap)}{_each_argument(argument)}</{tags[0]}>'
        case "key as tag":
            call = f"<{name}>{_text(gap)}{_each_argument(f'<{{{{ k }}}}>{bare}</{{{{ k }}}}>{_text(gap)}')}</{name}>"
        case "JSON in tags":
            call = f"{name}{_each_argument(f'<{tags[0]}={{{{ k }}}}>{{{{ v | tojson }}}}</{tags[0]}>')}"
        case "keywords":
            value = _put("v | tojson if v is string else v")
            call, is_listed = f"{name}({_each_argument(_put('k') + '=' + value, ', ')})", True
        case "unescaped keywords":
            value = _put("'\"' ~ v ~ '\"' if v is string else v | tojson")
            call, is_listed = f"{name}({_each_argument(_put('k') + '=' + value, ', ')})", True
        case "Python dict":
            call = f"{name} {_put(f'dict({_ARGUMENTS})')}"
        case _:
            quotes = pair()
            macro = (
                f"{{% macro put(v) %}}{{% if v is string %}}{quotes[0]}{{{{ v }}}}{quotes[1]}{{% elif v is mapping %}}"
                "{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ put(x) }}{{ ',' if not loop.last }}{% endfor %}}"
                "{% elif v is iterable %}[{% for x in v %}{{ put(x) }}{{ ',' if not loop.last }}{% endfor %}]"
                "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
            )
            call = f"{word()}:{name}{_put(f'put({_ARGUMENTS})')}"
    section = pair() if is_listed or rng.random() < 0.5 else ("", "")
    if is_listed:
        section, between = (section[0] + gap + "[", "]" + gap + section[1]), ", "
    else:
        own = pair()
        call = _text(own[0] + gap) + call + _text(gap + own[1])
    (think, thought), (say, said) = pair(), pair() if rng.random() < 0.4 else ("", "")
    field = "m." + rng.choice(["reasoning_content", "reasoning", "thinking"])
    reasoning = (
        f"{{% if {field} %}}{_text(think + gap)}{_put(field)}{_text(gap + thought + gap * 2)}{{% endif %}}"
    )
    tools = "{% if tools %}<|role|>tools: {{ tools | tojson }}<end>{% endif %}" * (rng.random() < 0.8)
    opened = f"{{% if enable_thinking %}}{_text(think + gap)}{{% endif %}}" * (rng.random() < 0.5)
    source = (
        f"{macro}{tools}{{% for m in messages %}}<|role|>{{{{ m.role }}}}:{reasoning}"
        f"{{% if m.role != 'assistant' %}}{{{{ m.content }}}}"
        f"{{% elif m.content %}}{say}{{{{ m.content }}}}{said}{{% endif %}}"
        f"{{% if m.tool_calls %}}{{% if m.content %}}{_text(gap)}{{% endif %}}{_text(section[0])}"
        f"{{% for c in m.tool_calls %}}{call}{{% if not loop.last %}}{_text(between)}{{% endif %}}{{% endfor %}}"
        f"{_text(section[1])}{{% endif %}}<end>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|role|>assistant:{opened}{{% endif %}}"
    )
    return MadeUp(source, [*markers, "<|role|>"], layout)
