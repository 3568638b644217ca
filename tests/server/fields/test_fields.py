"""What the fields of other servers, and older ones, do to an answer."""

import json
import logging
import re

import pytest

import support
from infc.tokenizer.chat_template import ChatTemplate
from scripted import ANSWER, CALLS, CHAT_TOOLS, CONTEXT, END, REASONED, THOUGHT, WRITTEN_CALLS, conforms, user

CHAT, COMPLETIONS, MESSAGES, RESPONSES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
)


def chat(server, **fields):
    response = server.post(CHAT, {"messages": user(), "max_tokens": 80} | fields)
    assert response.status_code == 200, response.text
    return response.json()


def said(server, **fields):
    return chat(server, **fields)["choices"][0]["message"]["content"]


def test_a_seed_of_minus_one_is_random(server):
    fields = {"temperature": 1, "max_tokens": 12, "ignore_eos": True}
    assert len({said(server, seed=-1, **fields) for _ in range(3)}) == 3
    assert len({server.engine.generate("a", seed=-1, **fields).text for _ in range(3)}) == 3
    assert len({said(server, seed=-2, **fields) for _ in range(2)}) == 1


def test_repeat_penalty_is_a_penalty(server):
    fields = {"temperature": 0, "max_tokens": 30, "ignore_eos": True}
    penalised = said(server, repeat_penalty=10, **fields)
    assert penalised == said(server, repetition_penalty=10, **fields) != said(server, **fields)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["ebb", "flood"]}}, "ebb|flood"),
        ({"guided_choice": ['a"\\', "é.*\n"], "ignore_eos": True}, r'a"\\|é\.\*\n'),
        ({"grammar": 'root ::= ("yes" | "no") " " [0-9]{2}'}, r"(yes|no) \d\d"),
        ({"ebnf": 'root ::= "(" root ")" | "x"', "logit_bias": [["x", 4]]}, r"\(*x\)*"),
        ({"structured_outputs": {"grammar": 'start: "n=" N\nN: /[1-9]{3}/'}}, r"n=\d{3}"),
        ({"json_schema": {"name": "a", "schema": {"const": 7}}}, "7"),
        (
            {
                "json_schema": {
                    "const": [1, 2],
                    "x-guidance": {"whitespace_flexible": False, "item_separator": ",  "},
                }
            },
            r"\[1,  2\]",
        ),
        ({"regex": "a{1,9}", "min_tokens": 9, "bad_words": ["b"], "logit_bias": [[END, 100]]}, "a{9}"),
        (
            {
                "response_format": {"type": "json_object"},
                "guided_json": {"const": {"a": [1, 2]}},
                "structured_outputs": {"disable_any_whitespace": True},
                "logit_bias": {" ": 100},
            },
            re.escape('{"a":[1,2]}'),
        ),
    ],
)
def test_choices_and_grammars_bind_the_answer(server, fields, pattern):
    for choice in chat(server, n=3, seed=1, temperature=1, think=False, **fields)["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"]) and choice["finish_reason"] == "stop"


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('root ::= [a-z]+ "ing"', "lining"),
        ('root ::= ([0-9]+)? ([.+)]{1,2} )* "x"', "12.+)x"),
        ('root ::= "/./" . "b" # a "note', "/./\nb"),
    ],
)
def test_gbnf_allows_all_that_llama_cpp_does(server, script, grammar, text):
    script.say(text)
    assert said(server, grammar=grammar) == text


def test_a_long_chain_of_references_does_not_overflow_the_stack(server):
    def link(n):
        return {"properties": {"a": {"$ref": f"#/$defs/{(n + 1) // 300}/$defs/{(n + 1) % 300}"}}}

    groups = {
        str(group): {"$defs": {str(n): link(300 * group + n) for n in range(300)}} for group in range(5)
    }
    schema = link(-1) | {"type": "object", "$defs": groups | {"5": {"$defs": {"0": {}}}}}
    lark = "start: A0\n" + "".join(f"A{n}: A{n + 1}\n" for n in range(4500)) + 'A4500: "{"'
    for fields in {"json_schema": schema}, {"grammar": lark}:
        assert said(server, think=False, max_tokens=1, **fields).startswith("{")


@pytest.mark.parametrize(
    "off",
    [
        {"enable_thinking": False},
        {"enable_thinking": False, "reasoning_effort": "high"},
        {"thinking": {"type": "disabled"}},
        {"think": False},
        {"reasoning": {"enabled": False}},
        {"reasoning_effort": "off"},
        {"extra_body": {"chat_template_kwargs": {"thinking": False}}},
    ],
    ids=json.dumps,
)
def test_each_switch_turns_reasoning_off(server_for, off):
    server = server_for("xml")
    assert server.prompt_of(messages=user()).endswith("<think>\n")
    assert server.prompt_of(messages=user(), **off).endswith("</think>\n\n")
    assert "reasoning" not in chat(server, max_tokens=5, **off)["choices"][0]["message"]


def test_reasoning_can_be_left_out_of_the_response(server, script):
    script.say(REASONED + ANSWER)
    assert chat(server)["choices"][0]["message"]["reasoning"] == THOUGHT
    message = chat(server, reasoning={"exclude": True})["choices"][0]["message"]
    assert message["content"] == ANSWER and "reasoning" not in message


def test_what_stops_an_answer_and_what_its_text_keeps(server, script):
    script.say("a.b.c<|fim_prefix|>d")
    [dot] = server.engine.processor.codec.encode(".", False)
    assert said(server) == "a.b.cd"
    assert said(server, skip_special_tokens=False) == "a.b.c<|fim_prefix|>d"
    assert said(server, stop="<|fim_prefix|>") == "a.b.c"
    assert said(server, stop=".", min_tokens=2) == "a.b"
    assert said(server, stop="c", stop_sequences=["b"]) == "a."
    assert said(server, stop=".b", include_stop_str_in_output=True) == "a.b"
    assert said(server, stop_token_ids=[dot]) == "a"
    assert said(server, stop_token_ids=[dot], no_stop_trim=True) == "a."
    assert said(server, max_tokens=3, max_completion_tokens=4, n_predict=-1, num_predict=-2) == "a.b"


def test_the_older_functions_get_the_older_answer(server, script):
    script.say(WRITTEN_CALLS["hermes"])
    fields = {"model": "any", "messages": user(), "functions": [tool["function"] for tool in CHAT_TOOLS]}
    [choice] = conforms(server.openai.chat.completions.create(**fields)).choices
    call = choice.message.function_call
    assert (call.name, json.loads(call.arguments)) == CALLS[0]
    assert choice.finish_reason == "function_call" and not choice.message.tool_calls
    chunks = [each.choices[0] for each in server.openai.chat.completions.create(stream=True, **fields)]
    pieces = [each.delta.function_call for each in chunks if each.delta.function_call]
    assert (pieces[0].name, "".join(each.arguments for each in pieces)) == (call.name, call.arguments)
    assert chunks[-1].finish_reason == "function_call"
    script.say(WRITTEN_CALLS["hermes"].replace("weather", "clock"))
    named = server.openai.chat.completions.create(function_call={"name": "clock"}, max_tokens=60, **fields)
    assert named.choices[0].message.function_call.name == "clock"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "prompt", "nothing", "end"),
    [
        (MESSAGES, "messages", {"max_tokens": 0}, '"stop_reason": "max_tokens"'),
        (CHAT, "messages", {"max_tokens": 0}, '"finish_reason": "length"'),
        (COMPLETIONS, "prompt", {"n_predict": 0}, '"finish_reason": "length"'),
        (RESPONSES, "input", {"prompt_cache_options": {"prewarm": True}}, '"output": [], "usage": {'),
    ],
    ids=lambda value: value if str(value).startswith("/") else "",
)
def test_no_tokens_only_caches_the_prompt(server, route, prompt, nothing, end, stream):
    text = f"{route} {stream} " + "word " * 20
    body = {prompt: user(text) if prompt == "messages" else text}
    first = server.post(route, body | nothing | {"stream": stream})
    assert first.status_code == 200 and end in first.text and '"predicted_n": 0' in first.text
    timings = server.post(route, body | {"max_tokens": 1}).json()["timings"]
    assert timings["cache_n"] > 100 and timings["prompt_n"] <= 16


def test_a_salt_keeps_a_prompt_from_the_cache_of_others(server):
    def is_cached(**fields):
        return bool(chat(server, messages=user("salted " * 9), max_tokens=0, **fields)["timings"]["cache_n"])

    salts = {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_salt": "b"}, *[{"cache_prompt": False}] * 2
    assert [is_cached(**each) for each in salts] == [False, True, False, False, False]


def test_fields_that_shape_the_prompt(server):
    begun = [*user(), {"role": "assistant", "content": "Hi"}]
    assert server.prompt_of(messages=begun, add_generation_prompt=False).endswith("Hi<end>")
    going_on = {"continue_final_message": True, "add_generation_prompt": False, "max_tokens": 0}
    assert said(server, messages=begun, echo=True, **going_on) == "Hi"
    counted = server.post(RESPONSES, {"input": begun} | going_on).json()["usage"]["input_tokens"]
    assert counted == server.post("/tokenize", {"messages": begun} | going_on).json()["count"]
    for specials, count in (True, 3), (False, 2):
        usage = server.post(COMPLETIONS, {"prompt": "ab", "add_special_tokens": specials, "max_tokens": 0})
        assert usage.json()["usage"]["prompt_tokens"] == count


def test_documents_and_the_level_alone_reach_a_template_that_reads_them(server, monkeypatch):
    chat(server, max_tokens=0)  # The server probes its own template first.
    setting, source = (
        server.engine.processor,
        "{% for m in messages %}{{ m.content }}{% endfor %}{{ documents }}{{ reasoning_effort }}",
    )
    monkeypatch.setattr(
        type(setting.prompt_builder.chat_format),
        "effort",
        lambda _, level: {"reasoning_effort": level} if level != "none" else {},
    )
    monkeypatch.setattr(setting.codec, "template_source", source)
    monkeypatch.setattr(setting.codec, "template", ChatTemplate(source, {}))
    fields = {"documents": [{"text": "Tides."}], "output_config": {"effort": "high"}}
    assert server.prompt_of(messages=user(), **fields) == "Hello[{'text': 'Tides.'}]high"


def test_truncation_drops_the_oldest_messages_and_keeps_the_system_prompt(server):
    system = [{"role": "system", "content": "Rules."}]
    turns = [{"role": role, "content": str(n) * 900} for n in range(4) for role in ("user", "assistant")][:-1]
    assert server.post(RESPONSES, {"input": system + turns}).status_code == 400
    fitted = server.post(
        RESPONSES, {"input": system + turns, "truncation": "auto", "max_output_tokens": 0}
    ).json()
    kept = server.post("/tokenize", {"messages": system + turns[-3:]}).json()["count"]
    assert fitted["usage"]["input_tokens"] == kept < CONTEXT


def test_token_ids_come_back_when_they_are_asked_for(server, script):
    script.say("ab")
    ids, fields = server.engine.processor.codec.encode("ab" + END, False), {"return_token_ids": True}
    whole = chat(server, logprobs=True, return_tokens_as_token_ids=True, **fields)
    assert whole["prompt_token_ids"] == server.post("/tokenize", {"messages": user()}).json()["tokens"]
    assert whole["choices"][0]["token_ids"] == ids
    assert [each["token"] for each in whole["choices"][0]["logprobs"]["content"]] == [
        f"token_id:{id}" for id in ids
    ]
    for route, prompt in (CHAT, {"messages": user()}), (COMPLETIONS, {"prompt": "a"}):
        lines = re.findall("data: ({.*)", server.post(route, prompt | fields | {"stream": True}).text)
        assert [id for line in lines for id in json.loads(line)["choices"][0].get("token_ids", ())] == ids
        assert ["prompt_token_ids" in line for line in lines[:2]] == [True, False]


def test_the_tokenizers_routes_give_pieces_and_skip_control_tokens(server):
    pieces = server.post("/tokenize", {"content": "aé", "with_pieces": True}).json()["tokens"]
    assert [each["piece"] for each in pieces] == ["a", [0xC3], [0xA9]]
    spelled = server.post("/tokenize", {"prompt": "a b", "return_token_strs": True}).json()
    assert spelled["token_strs"] == ["<s>", "a", "Ġ", "b"]
    body = {"tokens": spelled["tokens"], "skip_special_tokens": True}
    assert server.post("/detokenize", body).json()["prompt"] == "a b"
    for body, phrase in (
        ({"prompt": "a", "content": "b"}, "one of"),
        ({"content": "a", "parse_special": False}, "parse"),
    ):
        assert phrase in server.post("/tokenize", body).json()["error"]["message"]


@pytest.mark.parametrize(
    ("fields", "phrase"),
    [
        ({"temprature": 0}, "temprature is not a field of Chat Completions. Did you mean temperature?"),
        ({"max_token": 5}, "Did you mean max_tokens?"),
        ({"structured_output": {"regex": "a"}}, "Did you mean structured_outputs?"),
        ({"reasoning": {"efort": "none"}}, "Did you mean reasoning.effort?"),
        ({"toolChoice": "required"}, "Did you mean tool_choice?"),
        ({"extra_body": {"tools": CHAT_TOOLS}}, "extra_body.tools is not a field"),
        ({"system": "Be brief."}, "system is not supported by Chat Completions, only by Messages"),
        ({"repetition_penalty": 2, "repeat_penalty": 3}, "repetition_penalty and repeat_penalty disagree"),
        ({"top_k": 2, "options": {"topK": 3}}, "top_k and options.topK disagree"),
        ({"guided_json": {"type": "array"}, "json_schema": {}}, "guided_json and json_schema disagree"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "response_format and regex disagree"),
        (
            {"enable_thinking": True, "reasoning_effort": "none"},
            "enable_thinking and reasoning_effort disagree",
        ),
        ({"functions": [{"name": "a"}], "tools": CHAT_TOOLS}, "either functions or tools"),
        ({"response_format": {"type": "text", "schema": {}}}, "needs the type json_schema"),
        ({"repeat_penalty": -1}, "repeat_penalty: "),
        ({"reasoning_effort": "hgih"}, "reasoning_effort must be one of"),
        ({"stream_options": True}, "stream_options must be an object"),
        ({"grammar": "root ::= missing"}, "Rule 'missing' not found"),
        ({"grammar": 'start: "a" ('}, "grammar"),
        ({"grammar": 'start: a\na[temperature=2]: "stop="'}, "cannot have temperature"),
        ({"grammar": 'a ::= "a"\n' * 1001}, "over 1,000 rules"),
        ({"documents": [{"text": "a"}]}, "documents is not supported by this model's chat template"),
        ({"best_of": 2}, "best_of"),
        ({"samplers": ["temperature"]}, "samplers cannot reorder"),
        ({"prompt_logprobs": 0}, "prompt_logprobs is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "can only clear thinking"),
        ({name: dict.fromkeys(map(str, range(300)), 1) for name in ("text", "Text")}, "over 512 fields"),
        ({"stop": ["a"] * 65}, "stop must have at most 64 strings"),
        ({"response_format": {"type": "json_object", "shema": {"required": ["a"]}}}, "Write 'schema'"),
        ({"tools": [{"type": "funtion", "function": {"name": "a"}}]}, "Write 'function'"),
        ({"tools": [*CHAT_TOOLS, {"name": "odd", "parameters": 1}]}, "in the tool 'odd': parameters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_misspellings_and_disagreements_get_a_400_with_the_names(server, fields, phrase):
    response = server.post(CHAT, {"messages": user(), "max_tokens": 1} | fields)
    assert response.status_code == 400 and phrase in response.json()["error"]["message"]


def test_the_log_names_a_refused_field(server, caplog):
    with caplog.at_level(logging.INFO, "infc"):
        server.post(CHAT, {"messages": user(), "typical_p": 0.5})
        support.wait_until(lambda: "typical_p is not supported" in caplog.text)


CLIENTS = {
    "Codex": (
        RESPONSES,
        """{"input": "a", "instructions": "b", "tools": [], "tool_choice": "auto", "parallel_tool_calls": false,
        "reasoning": {"effort": "medium", "summary": "auto", "context": "all_turns"}, "store": false,
        "stream_options": {"reasoning_summary_delivery": "sequential_cutoff"}, "service_tier": "priority",
        "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k", "text": {"verbosity": "low"},
        "client_metadata": {"a": "b"}}""",
    ),
    "Claude Code": (
        MESSAGES,
        """{"system": [], "tools": [], "metadata": {"user_id": "a"}, "temperature": 1, "speed": "fast",
        "thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}}""",
    ),
    "opencode and pi": (
        CHAT,
        """{"store": false, "stream_options": {"include_usage": true}, "max_completion_tokens": 32000,
        "reasoningSummary": "auto", "textVerbosity": "low", "promptCacheKey": "k", "usage": {"include": true},
        "thinking": {"type": "enabled", "clear_thinking": false}, "reasoning_effort": "low", "tool_stream": true,
        "chat_template_kwargs": {"enable_thinking": true, "preserve_thinking": true}}""",
    ),
    "Open WebUI": (
        CHAT,
        """{"chat_id": "a", "session_id": "b", "id": "c", "conversation_id": "d", "features": {}, "files": [],
        "variables": {}, "tool_ids": ["a"], "function_calling": "native", "stream_response": true,
        "reasoning_tags": true, "params": {}, "options": {"num_ctx": 2048}, "format": "", "keep_alive": "5m"}""",
    ),
    "llama.cpp's defaults": (
        CHAT,
        """{"n_predict": -1, "seed": -1, "dynatemp_range": 0.0, "dynatemp_exponent": 1.0, "typical_p": 1.0,
        "top_n_sigma": -1.0, "xtc_probability": 0.0, "xtc_threshold": 0.1, "repeat_last_n": 64, "repeat_penalty": 1.0,
        "dry_multiplier": 0.0, "dry_base": 1.75, "dry_penalty_last_n": -1, "mirostat": 0, "mirostat_tau": 5.0,
        "n_keep": 0, "n_probs": 0, "min_keep": 0, "grammar": "", "grammar_lazy": false, "logit_bias": [], "lora": [],
        "cache_prompt": true, "reasoning_format": "auto", "timings_per_token": true, "post_sampling_probs": false,
        "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]}""",
    ),
    "LangChain and lm-eval": (
        COMPLETIONS,
        """{"prompt": ["a"], "n": 1, "best_of": 1, "logit_bias": {}, "logprobs": 1, "echo": true, "seed": 1234,
        "frequency_penalty": 0, "top_p": 1, "stop": ["</s>"], "use_beam_search": false, "length_penalty": 1.0,
        "skip_special_tokens": false, "spaces_between_special_tokens": false, "do_sample": false}""",
    ),
}
"""From these clients' sources and public reports, with the fields that they add for some models."""


@pytest.mark.parametrize("client", CLIENTS)
def test_what_clients_send_unasked_passes(server, client):
    route, fields = CLIENTS[client]
    prompt = {"messages": user()} if route in (CHAT, MESSAGES) else {}
    response = server.post(route, prompt | json.loads(fields) | {"model": "any", "max_tokens": 1})
    assert response.status_code == 200, response.text
