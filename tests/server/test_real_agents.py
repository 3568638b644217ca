"""Codex, Claude Code and opencode each use an MCP tool and patch a file, with a scripted model behind the server.

They run only in a network namespace that has nothing but loopback, each with a home folder of its own.
"""

import base64
import json
import os
import shutil
import subprocess
import sys
import threading
from itertools import pairwise

import pytest

import manual
import mcp_server
import scripted
import support
from infc.runtime.generation.request_state import InputProcessor

pytestmark = [pytest.mark.slow, pytest.mark.confined]
CONTEXT = 65536
MCP_COMMAND = [sys.executable, mcp_server.__file__]
BEFORE, AFTER = "tide: unknown\n", 'tide: "06:42" \\ Köln 😀\n'
PATCH = f"*** Begin Patch\n*** Update File: notes.txt\n@@\n-{BEFORE}+{AFTER}*** End Patch\n"
QUIET_CLAUDE = dict.fromkeys(
    ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_TELEMETRY", "DISABLE_AUTOUPDATER"), "1"
)
DONE = "The notes are up to date."


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Agents' prompts are long, so this model's tokenizer has learnt the words of the docs."""
    import tokenizers

    folder = tmp_path_factory.mktemp("agents")
    learnt = tokenizers.ByteLevelBPETokenizer()
    learnt.train(
        [str(path) for path in sorted(support.ROOT.glob("docs/**/*.md"))], 4000, 1, show_progress=False
    )
    tokenizer = tokenizers.Tokenizer.from_str(learnt.to_str())
    tokenizer.add_special_tokens(scripted.CONTROLS)
    tokenizer.add_tokens([tokenizers.AddedToken(text, normalized=False) for text in scripted.MARKERS])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(scripted, "CONTEXT", CONTEXT)
        scripted.save_checkpoint(folder / "model", tokenizer)
    with scripted.serving(support.compile_for_here(folder / "model", "cpu", folder / "artifact")) as server:
        yield server


class Session(scripted.Script):
    """The model makes these calls, one in each turn, and then says `DONE`."""

    def __init__(self, patch, url, folder):
        self._chosen = threading.local()
        super().__init__()
        self.url, self.home, self.project = url, folder, folder / "project"
        self.calls, self.prompts, self.tried = [], [], 0
        self.notes = self.project / "notes.txt"
        self.write("project/notes.txt", BEFORE)
        make = InputProcessor.prompt

        def choose(setting, request, *arguments):
            self.tried += bool(request.tools)
            prompt = make(setting, request, *arguments)
            text = setting.codec.decode(prompt.tokens)
            # Agents also ask for titles and the like, with no tools.
            calls = self.calls[text.count("<end>tool:\n") :] if request.tools else []
            self.prompts += [text] * bool(request.tools)
            call = (
                json.dumps({"name": calls[0][0], "arguments": calls[0][1]}, ensure_ascii=False)
                if calls
                else ""
            )
            self.say(f"On it.\n<tool_call>\n{call}\n</tool_call>" if calls else DONE)
            return prompt

        self.install(patch)
        patch.setattr(InputProcessor, "prompt", choose)

    text = property(lambda self: self._chosen.text, lambda self, text: setattr(self._chosen, "text", text))

    def write(self, name, text):
        (path := self.home / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def run(self, program, *arguments, input="", **variables):
        environment = {
            "HOME": self.home,
            "TMPDIR": self.home,
            "PATH": os.environ["PATH"],
            "INFC_KEY": "made-up",
        }
        return subprocess.run(
            [program, *arguments],
            input=input,
            cwd=self.project,
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=450,
        )

    def check(self, process):
        assert process.returncode == 0 and DONE in process.stdout, process.stdout + process.stderr
        assert self.notes.read_text() == AFTER, self.prompts[-1][-3000:]
        assert len(self.prompts) == len(self.calls) + 1
        assert "High tide in Kiel is at 06:42." in self.prompts[-1]
        for earlier, later in pairwise(self.prompts):
            assert later.startswith(earlier)


@pytest.fixture
def session(monkeypatch, served, tmp_path):
    return Session(monkeypatch, served.url, tmp_path)


def codex(session, *arguments, settings=""):
    session.write(
        ".codex/config.toml",
        f"""{settings}
        model = "local"
        model_provider = "infc"
        sandbox_mode = "workspace-write"
        check_for_update_on_startup = false
        analytics.enabled = false
        feedback.enabled = false
        [model_providers.infc]
        name = "infc"
        base_url = "{session.url}/v1"
        env_key = "INFC_KEY"
        [mcp_servers.harbour]
        command = "{MCP_COMMAND[0]}"
        args = ["{MCP_COMMAND[1]}"]
        required = true
        """,
    )
    return session.run("codex", "exec", "--skip-git-repo-check", *arguments)


@needs("codex")
def test_codex_calls_a_namespaces_tool_and_patches_through_its_shell(session):
    command = f"apply_patch <<'EOF'\n{PATCH}EOF"
    session.calls = [("mcp__harbour__tide", {"port": "Kiel"}), ("exec_command", {"cmd": command})]
    session.check(codex(session, "Note the tide."))
    assert "[Image left out" in session.prompts[-1]


@needs("codex")
def test_codex_searches_for_a_tool_and_patches_with_its_custom_tool(session):
    session.calls = [
        ("tool_search", {"query": "high tide"}),
        ("mcp__harbour__tide", {"port": "Kiel"}),
        ("apply_patch", {"input": PATCH}),
    ]
    catalog = support.ROOT / "examples/codex-models.json"
    session.check(codex(session, "Note the tide.", settings=f'model_catalog_json = "{catalog}"'))
    assert mcp_server.TOOL["description"] not in session.prompts[0] and "begin_patch" in session.prompts[0]


@needs("codex")
def test_codex_goes_on_after_a_refused_picture(session):
    (session.project / "a.png").write_bytes(base64.b64decode(mcp_server.PICTURE))
    assert "Could not process image" in codex(session, "Look.", "--image", "a.png").stderr
    assert DONE in codex(session, "resume", "--last", "Never mind.").stdout


def claude(session, *arguments, input=""):
    servers = {"mcpServers": {"harbour": {"command": MCP_COMMAND[0], "args": MCP_COMMAND[1:]}}}
    return session.run(
        *("claude", "--print", *arguments, "--mcp-config", json.dumps(servers)),
        *("--permission-mode", "acceptEdits", "--allowedTools", "mcp__harbour__tide"),
        input=input,
        ANTHROPIC_BASE_URL=session.url,
        ANTHROPIC_AUTH_TOKEN="made-up",
        ANTHROPIC_MODEL="local",
        CLAUDE_CODE_MAX_CONTEXT_TOKENS=str(CONTEXT),
        ENABLE_TOOL_SEARCH="true",
        **QUIET_CLAUDE,
    )


@needs("claude")
def test_the_agent_of_the_tutorial_writes_its_file(session):
    [step] = [step for step in manual.code_blocks("docs/tutorial.md", "sh") if "claude " in step]
    file = session.project / "project/hello.py"
    session.calls = [("Write", {"file_path": str(file), "content": 'print("Moin")'})]
    script = step.replace("http://localhost:8000", session.url)
    done = session.run("bash", "-ec", script, AGENT_KEY="made-up", CONTEXT=str(CONTEXT), **QUIET_CLAUDE)
    assert done.stdout.splitlines() == [DONE, "Moin"], done.stderr


@needs("claude")
def test_claude_code_loads_a_deferred_tool_and_edits(session):
    path = str(session.notes)
    session.calls = [
        ("ToolSearch", {"query": "select:mcp__harbour__tide", "max_results": 1}),
        ("mcp__harbour__tide", {"port": "Kiel"}),
        ("Read", {"file_path": path}),
        ("Edit", {"file_path": path, "old_string": BEFORE, "new_string": AFTER}),
    ]
    session.check(claude(session, "Note the tide."))
    assert [mcp_server.TOOL["description"] in prompt for prompt in session.prompts[:2]] == [False, True]
    assert "[Image left out" in session.prompts[-1]


@pytest.mark.parametrize(
    ("kind", "media_type", "data"),
    [("image", "image/png", mcp_server.PICTURE), ("document", "application/pdf", "JVBERi0xLjQK")],
    ids=["image", "damaged PDF"],
)
@needs("claude")
def test_claude_code_goes_on_after_a_refused_file(session, kind, media_type, data):
    part = {"type": kind, "source": {"type": "base64", "media_type": media_type, "data": data}}
    line = json.dumps({"type": "user", "message": {"role": "user", "content": [part]}})
    claude(
        session, "--input-format=stream-json", "--output-format=stream-json", "--verbose", input=line + "\n"
    )
    assert DONE in claude(session, "Never mind.", "--continue").stdout
    assert session.tried == len(session.prompts) + 1


@needs("opencode")
def test_opencode_calls_an_mcp_tool_and_edits(session):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{session.url}/v1", "apiKey": "{env:INFC_KEY}"},
        "models": {"local": {"limit": {"context": CONTEXT, "output": 8192}}},
    }
    settings = {
        "model": "infc/local",
        "provider": {"infc": provider},
        "mcp": {"harbour": {"type": "local", "command": MCP_COMMAND}},
        "autoupdate": False,
        "share": "disabled",
    }
    session.write(".config/opencode/opencode.json", json.dumps(settings))
    path = str(session.notes)
    session.calls = [
        ("harbour_tide", {"port": "Kiel"}),
        ("read", {"filePath": path}),
        ("edit", {"filePath": path, "oldString": BEFORE, "newString": AFTER}),
    ]
    quiet = {f"OPENCODE_DISABLE_{name}": "1" for name in ("MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS")}
    session.check(session.run("opencode", "run", "Note the tide.", **quiet))
