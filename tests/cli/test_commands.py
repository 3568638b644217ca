import json
import os
import pty
import subprocess
import sys

import pytest

import infc
import support
from support import assert_refused, infc_command


def test_run_streams_text_and_imports_no_compiler(cpu_artifact):
    done = infc_command(
        "run",
        cpu_artifact,
        "-p",
        "hi",
        "-n",
        12,
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        encoding="utf-8",
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "tokenizers" in imported
    assert not imported & {"torch", "triton", "transformers", "infc.compiler", "ml_dtypes", "numpy.random"}
    with infc.Engine(cpu_artifact) as engine:
        expected = engine.generate(messages=[{"role": "user", "content": "hi"}], max_tokens=12).text
    assert done.stdout.splitlines() == (expected + "\n").replace("\r", "\n").splitlines()


def test_a_prompt_that_is_not_utf8_is_refused_and_not_mended(cpu_artifact):
    assert_refused(infc_command("run", cpu_artifact, "-p", "caf\udce9"), "-p is not UTF-8")


def test_json_has_the_documented_fields_and_the_prompt_can_be_piped(cpu_artifact):
    line = json.loads(
        infc_command(
            "run", cpu_artifact, "--raw", "-n", 3, "--ignore-eos", "--logprobs", 2, input="abc"
        ).stdout
    )
    assert line.keys() == {"id", "text", "token_ids", "finish_reason", "logprobs", "usage"}
    assert line["usage"] == {
        "prompt_tokens": 4,
        "cached_tokens": 0,
        "completion_tokens": 3,
        "drafted_tokens": 0,
        "accepted_tokens": 0,
    }
    assert [len(entry["top_logprobs"]) for entry in line["logprobs"]] == [2, 2, 2]


def test_a_batch_keeps_its_order_and_bad_lines_get_their_own_errors(cpu_artifact, tmp_path):
    lines = [
        b'\xef\xbb\xbf{"id": "long", "prompt": "a", "max_tokens": 30.0, "tenant": "x", "priority": 1}',
        b"",
        b'{"id": 2, "messages": [{"role": "user", "content": "a"}], "max_tokens": null}',
        b'{"id": "range", "prompt": [999]}',
        b'{"id": "cut", "prompt',
        b'{"id": "latin", "prompt": "\xe9"}',
        b"[1]",
        b'{"id": "last", "prompt": [1, 2], "max_completion_tokens": 1}',
    ]
    (tmp_path / "batch.jsonl").write_bytes(b"\r\n".join(lines))
    done = infc_command("run", cpu_artifact, "--batch", tmp_path / "batch.jsonl", "-n", 2, "--ignore-eos")
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert [result["id"] for result in results] == ["long", 2, "range", None, None, None, "last"]
    assert [len(results[index]["token_ids"]) for index in (0, 1, 6)] == [30, 2, 1]
    for result, phrase in zip(
        results[2:6], ["no token 999", "Line 5 is not JSON", "Line 6 is not UTF-8", "Line 7"], strict=True
    ):
        assert result.keys() == {"id", "error"} and phrase in result["error"]


def test_a_terminal_gets_a_chat_that_remembers_until_it_is_cleared(cpu_artifact):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "infc", "run", cpu_artifact, "-n", "2", "--json"]
    with subprocess.Popen(
        command, stdin=theirs, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, cwd=support.ROOT
    ) as process:
        os.write(ours, b"one\none\n/clear\none\n\x04")
        output, _ = process.communicate(timeout=60)
    os.close(ours)
    os.close(theirs)
    first, second, third = (
        json.loads(line[line.index("{") :])["usage"]["prompt_tokens"]
        for line in output.splitlines()
        if "{" in line
    )
    assert process.returncode == 0 and first == third < second


def test_inspect_reports_the_contract_fields(cards_artifact, cpu_artifact):
    summary = json.loads(infc_command("inspect", cards_artifact, "--json").stdout)
    assert summary["format_version"] == 5
    assert [(stage["target"], stage["layers"]) for stage in summary["stages"]] == [
        ("rtx3090", [0, 1]),
        ("rtx5090", [1, 2]),
    ]
    for stage in (
        summary["stages"] + json.loads(infc_command("inspect", cpu_artifact, "--json").stdout)["stages"]
    ):
        assert stage["weight_bytes"] > 0 and stage["kv_tokens"] > 0
        assert all(
            kernel.keys() >= {"name", "config"} and kernel["tuned"] == "estimated"
            for kernel in stage["kernels"]
        )
    table = infc_command("inspect", cards_artifact, "--kernels").stdout
    assert "sm_120" in table and "tile_rows=" in table


def test_targets_and_version():
    listed = [line.split()[0] for line in infc_command("targets").stdout.splitlines()[1:]]
    geforce = [f"rtx{number}" for number in ("3060", "3090", "4060ti", "4090", "5060ti", "5080", "5090")]
    assert sorted(listed) == ["a100", "cpu", "h100", "h200", "l40s", *geforce, "rtxpro6000"]
    assert infc.__version__ in infc_command("--version").stdout


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        (["compile", "model", "--target", "rtx4091"], ["Unknown target 'rtx4091'", "Did you mean rtx4090?"]),
        (["compile", "model", "--quant", "q7"], ["Unknown --quant", "q5_k"]),
        (["compile", "model", "--split", "a,b"], ["like 12,18"]),
        (["compile", "model", "--rope-scaling", "yarn"], ["JSON object"]),
        (["compile", "model", "--target", "cpu", "-o", "/proc/out"], ["/proc", "Check the path"]),
        (["run", "nowhere.infc", "-p", "a"], ["no such folder", "infc compile"]),
        (["run", "nowhere", "-p", "a"], ["no such folder", "infc compile"]),
        (["run", "nowhere", "-p", "a", "--temperature", "-1"], ["temperature"]),
        (["inspect", "tests"], ["no manifest.json"]),
    ],
)
def test_a_mistake_exits_2_with_the_cause_and_the_fix(arguments, phrases):
    assert_refused(infc_command(*arguments, env=os.environ | {"HF_HUB_OFFLINE": "1"}), *phrases)


def test_a_missing_c_compiler_exits_2(tmp_path):
    done = infc_command(
        "compile", "model", "-o", tmp_path / "out", env=os.environ | {"PATH": str(tmp_path), "CC": ""}
    )
    assert_refused(done, "no C compiler", "apt install gcc")


def test_compiling_on_a_machine_with_only_the_runtime_exits_2(checkpoint, tmp_path):
    script = "import sys; sys.modules['transformers'] = None; from infc.cli import main; main()"
    command = [
        sys.executable,
        "-c",
        script,
        "compile",
        checkpoint("llama"),
        "--target",
        "cpu",
        "-o",
        tmp_path / "out",
        "--cache-dir",
        tmp_path / "cache",
    ]
    assert_refused(
        subprocess.run(command, capture_output=True, text=True, cwd=support.ROOT), "needs transformers"
    )


def test_a_damaged_artifact_exits_2(cpu_artifact, copy_of):
    os.truncate((artifact := copy_of(cpu_artifact)) / "weights/layer0.safetensors", 1000)
    for command in ["run", artifact, "-p", "a"], ["inspect", artifact]:
        assert_refused(infc_command(*command), "layer0.safetensors has 1,000 bytes", "infc compile")


@pytest.mark.slow
def test_an_unsupported_op_and_a_truncated_checkpoint_exit_2(checkpoint, copy_of, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(support.COMMON | {"model_type": "bloom"}))
    done = infc_command("compile", tmp_path, "--weights", "random", "--target", "cpu", "-o", tmp_path / "out")
    assert_refused(done, "Unsupported op", "BloomAttention", "docs/models.md")
    os.truncate((model := copy_of(checkpoint("llama"))) / "model.safetensors", 50_000)
    assert_refused(
        infc_command("compile", model, "--target", "cpu", "-o", tmp_path / "out"), "is truncated", "again"
    )
    assert not (tmp_path / "out").exists()
