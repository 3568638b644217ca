import json

import pytest
import transformers

import support
from infc.artifact.reader import Artifact
from infc.compiler.frontend.chat_templates import PROBE_TOOLS, choose_templates, stored_templates
from infc.errors import InfcError
from infc.tokenizer.chat_template import ChatTemplate
from infc.tokenizer.codec import TextCodec

MESSAGES = [{"role": "user", "content": "Hi"}]
RESPONSE = {"start_anchor": "assistant: ", "fields": {"content": {"close": "<end>", "content": "text"}}}


def marked(mark):
    return f"{mark}{{{{ tools | length if tools }}}}{support.CHAT_TEMPLATE}"


def save(folder, in_config=None, files=(), **settings):
    support.save_tokenizer(folder)
    (folder / "chat_template.jinja").unlink()
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(
        json.dumps(config | {"chat_template": in_config} | settings)
    )
    for name, text in dict(files).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


LISTED = [{"name": name, "template": marked(name)} for name in ("tool_use", "rag", "default")]
FILE = {"chat_template.jinja": marked("file")}
TOOL_FILE = {"additional_chat_templates/tool_use.jinja": marked("tool file")}
LEGACY = {"chat_template.json": json.dumps({"chat_template": marked("legacy")})}


@pytest.mark.parametrize(
    ("in_config", "files"),
    [
        (LISTED, {}),
        (LISTED, FILE),
        (LISTED, FILE | TOOL_FILE),
        (marked("config"), LEGACY),
        (None, FILE | {"additional_chat_templates/default.jinja": marked("additional")}),
    ],
)
def test_the_template_is_the_one_that_transformers_chooses(tmp_path, in_config, files):
    save(tmp_path, in_config, files)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    sources = choose_templates(stored_templates(tmp_path), None)
    ours = ChatTemplate(sources["default"], {"bos_token": "<s>"}, sources.get("tool_use"))
    for tools in None, PROBE_TOOLS:
        assert ours.render(MESSAGES, variables={"tools": tools}) == theirs.apply_chat_template(
            MESSAGES, tools, add_generation_prompt=True, tokenize=False
        )


def test_a_processors_template_serves_where_the_tokenizer_has_none(tmp_path):
    save(tmp_path, None, LEGACY)
    expected = transformers.ProcessorMixin.get_processor_dict(tmp_path)[0]["chat_template"]
    assert stored_templates(tmp_path) == {"default": expected}


@pytest.mark.parametrize(
    ("in_config", "message"),
    [
        (LISTED[:2], "named 'tool_use', 'rag', but none named default"),
        ([{"name": None, "template": "a"}], "list of objects"),
    ],
)
def test_templates_that_cannot_serve_are_refused_by_name(tmp_path, in_config, message):
    save(tmp_path, in_config)
    with pytest.raises(InfcError, match=message):
        choose_templates(stored_templates(tmp_path), None)


@pytest.mark.slow
def test_an_artifact_and_its_rebuild_keep_both_templates_and_the_response_template(
    checkpoint, copy_of, tmp_path
):
    save(model := copy_of(checkpoint("llama")), LISTED, response_template=RESPONSE)
    support.compile_for_here(model, "cpu", tmp_path / "first")
    support.compile_for_here(tmp_path / "first", "cpu", tmp_path / "second")
    codec = TextCodec(Artifact(tmp_path / "second"))
    assert codec.response_template == RESPONSE
    assert codec.template.render(MESSAGES).startswith("default<s>")
    assert codec.template.render(MESSAGES, variables={"tools": PROBE_TOOLS}).startswith("tool_use1<s>")
