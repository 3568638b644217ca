"""Parts from which a test writes a short chat template."""

import json


def template(call="", tools="{{ tools | tojson if tools }}", text="{{ m.content }}", prompt=""):
    return (
        f"{tools}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}\n{{% if m.role != 'assistant' %}}{{{{ m.content }}}}"
        f"{{% else %}}{text}{{% if m.tool_calls %}}{call}{{% endif %}}{{% endif %}}<end>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|turn|>assistant\n{prompt}{{% endif %}}"
    )


def each_call(body, between=""):
    return (
        f"{{% for c in m.tool_calls %}}{body}{{{{ {json.dumps(between)} if not loop.last }}}}{{% endfor %}}"
    )


def each_argument(body):
    return f"{{% for k, v in c.function.arguments.items() %}}{body}{{% endfor %}}"


NAME, ARGUMENTS, BARE = (
    "{{ c.function.name }}",
    "{{ c.function.arguments | tojson }}",
    "{{ v if v is string else v | tojson }}",
)
