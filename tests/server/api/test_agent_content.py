"""What the model reads of each kind of message, item and block. A history is never refused."""

import base64
import io
import json
import zlib

import pytest

from infc.runtime.chat.rendering import pdf
from infc.runtime.requests.request import Request
from scripted import CHAT, MESSAGES, RESPONSES, user
from sdk_types import samples

PICTURE = "data:image/png;base64,iVBORw0KGgo" + "A" * 200
IMAGES = {
    CHAT: {"type": "image_url", "image_url": {"url": PICTURE}},
    RESPONSES: {"type": "input_image", "image_url": PICTURE},
    MESSAGES: {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": PICTURE[22:]},
    },
}
every_api = pytest.mark.parametrize("route", IMAGES)


def body_of(route, history):
    return {"input" if route == RESPONSES else "messages": history}


def text(route, words):
    return {"type": "input_text" if route == RESPONSES else "text", "text": words}


def with_result(route, content):
    return (
        user()
        + {
            CHAT: [
                {
                    "role": "assistant",
                    "tool_calls": [{"id": "a", "function": {"name": "clock", "arguments": "{}"}}],
                },
                {"role": "tool", "tool_call_id": "a", "content": content},
            ],
            RESPONSES: [
                {"type": "function_call", "call_id": "a", "name": "clock", "arguments": "{}"},
                {"type": "function_call_output", "call_id": "a", "output": content},
            ],
            MESSAGES: [
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "a", "name": "clock", "input": {}}],
                },
                *user([{"type": "tool_result", "tool_use_id": "a", "content": content}]),
            ],
        }[route]
    )


def refusal(server, route, history):
    response = server.post(route, body_of(route, history) | {"max_tokens": 1})
    assert response.status_code == 400
    return response.json()["error"]["message"]


@every_api
def test_a_misspelled_role_or_content_is_refused(server, route):
    assert "role" in refusal(server, route, [{"role": "usr", "content": "Hello"}])
    for role in "user", "assistant":
        assert "content" in refusal(server, route, [{"role": role, "contnet": "Hello"}, *user()])


@pytest.mark.parametrize(
    ("message", "phrase"),
    [
        ({"role": "user", "text": "Hello"}, "'text'"),
        ({"role": "assistant", "content": "", "toolCalls": [{}]}, "'tool_calls'"),
        ({"role": "tool", "content": "a", "tool_callid": "a"}, "'tool_call_id'"),
        ({"role": "assistant", "tool_calls": [{"name": "clock", "argumnts": "{}"}]}, "'arguments'"),
        ({"role": "user", "content": "a", "tool_calls": [{"name": "clock"}]}, "assistant"),
        ({"role": "user", "content": [{"type": "txet", "text": "a"}]}, "txet"),
        ({"role": "user", "content": [{"type": "text", "txet": "a"}]}, "needs a string"),
        ({"role": "user", "content": {"type": "text", "text": "a"}}, "list of parts"),
        ({"role": "user", "content": "What is this?", "images": ["AAAA"]}, "image content"),
        ({"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]}, "input_audio content"),
        ({"role": "user", "content": [{"type": "file", "file": {"file_id": "f"}}]}, "stores no files"),
    ],
)
def test_other_messages_that_would_lose_something_are_refused(server, message, phrase):
    assert phrase in refusal(server, CHAT, [message])


@every_api
def test_text_parts_do_not_run_together(read, route):
    def prompt(content):
        return read(route, **body_of(route, user(content)))

    assert "user:\n12\n34<end>" in prompt([text(route, "12"), text(route, "34")])
    assert (
        prompt([text(route, "12 34")]) == prompt([text(route, "12 "), text(route, "34")]) == prompt("12 34")
    )


@every_api
def test_a_picture_in_a_result_becomes_a_note_and_the_text_stays(read, route):
    prompt = read(route, **body_of(route, with_result(route, [text(route, "noon"), IMAGES[route]])))
    assert "tool:\nnoon\n[Image left out: this model reads only text.]<end>" in prompt


@every_api
def test_a_users_picture_is_refused_once_and_then_becomes_a_note(server, read, route):
    asked = user([text(route, "What is this?"), IMAGES[route]])
    for history in asked, [*asked, {"role": "system", "content": "A reminder."}]:
        message = refusal(server, route, history)
        assert message.startswith("Could not process image") and f"{IMAGES[route]['type']} content" in message
    # The second is how some clients send a tool's picture.
    for history in asked + user("Never mind."), with_result(route, "noon") + asked:
        assert "What is this?\n[Image left out" in read(route, **body_of(route, history))


@every_api
def test_half_an_emoji_is_taken_anywhere(read, route):
    history = with_result(route, "cut \ud83d, whole \ud83d\ude00, spelled \\ud83d, tail \ude00")
    body = body_of(route, history) | {"tools": [{"name": "clock", "description": "\ud83d"}], "max_tokens": 1}
    expected = "cut \ufffd, whole \U0001f600, spelled \\ud83d, tail \ufffd<end>"
    assert expected in (prompt := read(route, **body)) and '"description": "\ufffd"' in prompt
    raw = json.dumps(body, ensure_ascii=False).replace("\ud83d\ude00", "\U0001f600")
    assert read(route, raw.encode(errors="surrogatepass")) == prompt


def test_half_an_emoji_is_taken_from_python_too(server):
    request = Request.parse({"messages": with_result(CHAT, "cut \ud83d")})
    setting = server.engine.processor
    assert "cut \ufffd<end>" in setting.codec.decode(setting.prompt(request).tokens)


def test_older_and_other_spellings_of_chat_messages_give_the_same_prompt(read):
    modern = read(CHAT, messages=with_result(CHAT, '{"hour": 12}'))
    legacy = [
        {"role": "assistant", "content": None, "function_call": {"name": "clock", "arguments": ""}},
        {"role": "function", "name": "clock", "content": {"hour": 12}},
    ]
    assert read(CHAT, messages=user() + legacy) == modern
    answers = [
        {"content": "No.", "reasoning": "Hm."},
        {"refusal": "No.", "thinking": "Hm."},
        {"content": [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]},
    ]
    prompts = {read(CHAT, messages=[*user(), {"role": "assistant", **each}, *user()]) for each in answers}
    assert len(prompts) == 1 and "Hm.\n</think>\n\nNo.<end>" in prompts.pop()


def test_keys_that_clients_add_of_their_own_are_no_mistake(read):
    called = {"name": "clock", "arguments": "{}", "parsed_arguments": {"a": 1}}
    more = {"reasoning_id": "r", "extra_content": {"a": 1}, "provider_specific_fields": {"a": 1}}
    history = [
        *user(),
        {"role": "assistant", "tool_calls": [{"id": "a", "function": called}], **more},
        {"role": "tool", "tool_call_id": "a", "tool_name": "clock"},
    ]
    tool = {"name": "clock", "outputSchema": {"type": "object"}, "title": "Clock"}
    expected = read(CHAT, messages=with_result(CHAT, ""), tools=[{"name": "clock"}])
    assert read(CHAT, messages=history, tools=[tool]) == expected


def test_a_result_that_is_json_keeps_every_field(read):
    listing = [{"type": "file", "name": "a.py", "signature": "f(x)", "owner": None}]
    for route in IMAGES:
        assert json.dumps(listing[0]) in read(route, **body_of(route, with_result(route, listing)))


def test_authors_are_named_unless_they_are_the_model_itself(read):
    said = [("user", "ann"), ("assistant", "writer"), ("assistant", "critic"), ("user", None)]
    prompt = read(CHAT, messages=[{"role": role, "name": name, "content": "Hi"} for role, name in said])
    assert "user:\nann: Hi<end>assistant:\nHi<end>assistant:\ncritic: Hi<end>user:\nHi<end>" in prompt


def test_documents_and_search_results_keep_their_text_and_titles(read):
    blocks = [
        {"type": "document", "title": "Tides", "context": "Old", "source": {"type": "text", "data": "Ebb."}},
        {
            "type": "document",
            "source": {"type": "content", "content": [text(MESSAGES, "Flood."), IMAGES[MESSAGES]]},
        },
        {"type": "search_result", "title": "Moon", "source": "almanac", "content": [text(MESSAGES, "Full.")]},
    ]
    expected = (
        '<document title="Tides" context="Old">\nEbb.\n</document>\n'
        "<document>\nFlood.\n[Image left out: this model reads only text.]\n</document>\n"
        '<search_result title="Moon" source="almanac">\nFull.\n</search_result><end>'
    )
    for history in user(blocks), with_result(MESSAGES, blocks):
        assert expected in read(MESSAGES, messages=history)


def test_a_text_file_is_read_as_people_save_it(read):
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        data = base64.b64encode("Köln".encode(encoding)).decode()
        file = {"filename": "a.txt", "file_data": f"data:text/plain;charset={encoding};base64,{data}"}
        prompt = read(CHAT, messages=user([{"type": "file", "file": file}]))
        assert '<document filename="a.txt">\nKöln\n</document>' in prompt


def pdf_with(stream, password=None):
    import pypdf
    from pypdf.generic import DictionaryObject, NameObject, StreamObject

    def names(**fields):
        return DictionaryObject(
            {
                NameObject(f"/{key}"): NameObject(own) if isinstance(own, str) else own
                for key, own in fields.items()
            }
        )

    writer, contents = pypdf.PdfWriter(), StreamObject()
    contents.update(names(Filter="/FlateDecode"))
    contents._data = zlib.compress(stream)
    font = names(Type="/Font", Subtype="/Type1", BaseFont="/Helvetica")
    writer.add_blank_page(200, 200).update(
        names(Resources=names(Font=names(F=font)), Contents=writer._add_object(contents))
    )
    if password:
        writer.encrypt(password)
    writer.write(written := io.BytesIO())
    return written.getvalue()


SENTENCE = b"BT /F 12 Tf 10 100 Td (High tide is at six.) Tj ET\n"


def pdf_part(route, data):
    encoded = base64.b64encode(data).decode()
    file = {"filename": "tides.pdf", "file_data": f"data:application/pdf;base64,{encoded}"}
    source = {"type": "base64", "media_type": "application/pdf", "data": encoded}
    return {
        CHAT: {"type": "file", "file": file},
        RESPONSES: {"type": "input_file", **file},
        MESSAGES: {"type": "document", "source": source},
    }[route]


def test_a_pdfs_text_is_extracted_once_for_each_tenant(read, monkeypatch):
    runs, run, data = [], pdf.PdfCache._run, pdf_with(SENTENCE)
    monkeypatch.setattr(pdf.PdfCache, "_run", lambda *arguments: runs.append(run(*arguments)) or runs[-1])
    for route in IMAGES:
        assert "[Page 1]\nHigh tide is at six." in read(
            route, **body_of(route, user([pdf_part(route, data)]))
        )
    assert len(runs) == 1
    monkeypatch.setattr(pdf.PdfCache, "_run", lambda *arguments: ("Read again.", ""))
    assert "Read again." in read(CHAT, messages=user([pdf_part(CHAT, data)]), tenant="another")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: pdf_with(b""), "it has only pictures"),
        (lambda: pdf_with(SENTENCE, "secret"), "it needs a password"),
        (lambda: pdf_with(SENTENCE)[:200], "it is damaged"),
        (lambda: pdf_with(SENTENCE * 1_000_000), "it is too large or too complex"),
    ],
)
def test_a_pdf_that_cannot_be_read_is_refused_when_new_and_otherwise_a_note(
    server, read, monkeypatch, make, cause
):
    monkeypatch.setattr(pdf, "CPU_SECONDS", 3)
    part = pdf_part(MESSAGES, make())
    assert cause in refusal(server, MESSAGES, user([part]))
    assert f"[The PDF is left out, as {cause}" in read(MESSAGES, messages=with_result(MESSAGES, [part]))


def test_tools_that_the_provider_ran_read_as_calls_with_results(read):
    found = {"type": "web_search_result", "title": "Tides", "url": "u", "encrypted_content": "c2VjcmV0"}
    blocks = [
        {"type": "redacted_thinking", "data": "c2VjcmV0"},
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "tide"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [found]},
        text(MESSAGES, "At six."),
    ]
    prompt = read(MESSAGES, messages=[*user(), {"role": "assistant", "content": blocks}, *user()])
    assert (
        "<think>\n[Encrypted reasoning that this server cannot read.]" in prompt and "c2VjcmV0" not in prompt
    )
    assert (
        '{"name": "web_search", "arguments": {"query": "tide"}}\n</tool_call><end>tool:\n{"type": "web_search_result", '
        '"title": "Tides", "url": "u", "encrypted_content": "[encrypted]"}<end>assistant:\nAt six.<end>'
    ) in prompt


def test_an_error_is_marked_once(read):
    def result(content, **fields):
        block = {"type": "tool_result", "tool_use_id": "a", "content": content, **fields}
        return read(MESSAGES, messages=user() + user([block])).partition("tool:\n")[2].partition("<end>")[0]

    assert result("0 errors fixed", is_error=True) == "Error: 0 errors fixed"
    assert result("Error: no", is_error=True) == result("no", status="failed") == "Error: no"
    assert result("half", status="running") == "[Still running.] half"


def test_a_summary_replaces_what_came_before_and_a_reminder_is_cleared(read):
    reminder = {"role": "system", "content": "Hurry.", "clear_at": "next_user_message"}
    summary = {
        "role": "assistant",
        "content": [{"type": "compaction", "content": "Asked."}, text(MESSAGES, "So.")],
    }
    prompt = read(
        MESSAGES, system="Rule.", messages=[*user("Old"), summary, reminder, *user("New"), reminder]
    )
    assert prompt == (
        "<s>system:\nRule.<end>user:\n[A summary of the conversation so far:]\nAsked.<end>assistant:\nSo.<end>"
        "user:\nNew<end>system:\nHurry.<end>assistant:\n"
    )


def test_a_compaction_that_was_asked_for_can_be_sent_back(server, read, script):
    script.say("They said hello.")
    asked = [*user(), {"type": "compaction_trigger"}]
    events = list(server.openai.responses.create(model="any", input=asked, stream=True))
    [item] = [event.item for event in events if event.type == "response.output_item.done"]
    assert item.type == "compaction" and events[-1].response.output == [item]
    assert "so far:]\nThey said hello.<end>" in read(RESPONSES, input=[item.to_dict(), *user()])
    assert "another server" in read(
        RESPONSES, input=[{"type": "compaction", "encrypted_content": "gAAAA"}, *user()]
    )


def test_an_update_in_the_history_changes_the_format(server):
    update = {
        "type": "configuration_update",
        "text": {"format": {"type": "json_schema", "schema": {"const": 7}}},
    }
    response = server.openai.responses.create(
        model="any", input=[update, *user()], reasoning={"effort": "none"}
    )
    assert response.output_text.strip() == "7"


# These fields of the SDKs' types identify, sign or annotate something, or are files, which become notes.
NOT_TEXT = {
    *(
        "id",
        "call_id",
        "tool_use_id",
        "tool_call_id",
        "caller",
        "agent",
        "cache_control",
        "signature",
        "fingerprint",
    ),
    *(
        "annotations",
        "citations",
        "logprobs",
        "summary",
        "encrypted_content",
        "encrypted_stdout",
        "created_by",
    ),
    *(
        "image_url",
        "audio_url",
        "url",
        "file_id",
        "file_url",
        "file_data",
        "data",
        "video_id",
        "format",
        "result",
    ),
    *("environment", "acknowledged_safety_checks", "approval_request_id", "function_call", "tool_changes"),
    *("toolset_name", "tools", "reasoning", "transformations", "input_audio"),
}


def texts_in(value):
    if isinstance(value, dict):
        return {text for key, each in value.items() if key not in NOT_TEXT for text in texts_in(each)}
    if isinstance(value, list):
        return {text for each in value for text in texts_in(each)}
    return {value} if isinstance(value, str) and value.startswith("kept") else set()


def sdk_histories():
    """Each with its route, and the part of it that comes from an SDK's types."""
    from anthropic.types import ContentBlockParam
    from anthropic.types.beta import BetaContentBlockParam
    from openai.types.beta.beta_response_input_item_param import BetaResponseInputItemParam
    from openai.types.chat import ChatCompletionMessageParam
    from openai.types.responses import ResponseInputItemParam

    for block in samples(ContentBlockParam) + samples(BetaContentBlockParam):
        role = "user" if block["type"] in ("tool_result", "image", "document") else "assistant"
        yield MESSAGES, [{"role": role, "content": [block]}], block
    for item in samples(ResponseInputItemParam) + samples(BetaResponseInputItemParam):
        # A reference asks for stored state, a trigger has no text, and updates have tests of their own.
        if item["type"] not in ("item_reference", "compaction_trigger", "configuration_update"):
            yield RESPONSES, [item], item
    for message in samples(ChatCompletionMessageParam):
        yield CHAT, [{"role": "assistant", "content": "Hi"}, message], message


@pytest.mark.slow
def test_every_type_of_the_sdks_is_taken_and_its_text_reaches_the_model(read):
    ending, kinds, faults = [{"role": "assistant", "content": "Yes."}, *user()], set(), []
    bare = {route: read(route, **body_of(route, user() + ending)) for route in IMAGES}
    for route, history, sample in sdk_histories():
        prompt = read(route, **body_of(route, user() + history + ending))
        kinds.add(sample.get("type") or sample["role"])
        if (lost := {each for each in texts_in(sample) if each not in prompt}) or prompt == bare[route]:
            faults.append((sample, lost))
    assert not faults and len(kinds) > 60
