"""The build's key, what the cache saves, and linked weights."""

import dataclasses
import gc
import inspect
import json
import os
import shutil
import subprocess
import sys

import pytest

import infc
import support
from adapter_support import write_adapter
from infc.artifact.reader import Artifact
from infc.build_cache.store import BuildCache
from infc.compiler import driver
from infc.compiler.backends.cpu.c_compiler import CCompiler
from infc.compiler.backends.cuda import backend as cuda_backend
from infc.compiler.backends.cuda.triton_pool import CompileError, CompileRequest, TritonPool
from infc.compiler.build import Build
from infc.compiler.caching import inputs
from infc.compiler.options import CompileOptions
from infc.files.folders import list_files
from infc.selftest.fixtures.model_cases import CASES
from infc.weights import weight_packer
from infc.weights.loader import pack_linked_weights
from support import assert_refused, infc_command


def flip_the_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def test_every_option_changes_the_key(checkpoint, tmp_path):
    (template := tmp_path / "chat.jinja").write_text("{{ messages[0].content }}")
    (tuning := tmp_path / "tuning.jsonl").write_text(support.measurement().model_dump_json())
    adapter = write_adapter(tmp_path / "adapter")
    changes = {
        "target": ["rtx4090,cpu", "cpu,cpu:4GB", "cpu+cpu:4GB", "cpu"],
        "quant": ["q4_k", "q5_k", "q4_k_m"],
        "quant_override": [["a=q8_0"], ["a=q6_k"], ["a=q8_0", "b=q6_k"], ["b=q6_k", "a=q8_0"]],
        "force_kv": [True],
        "kv": ["fp8"],
        "max_context": [64],
        "split": [[1, 1]],
        "optimize": ["context"],
        "cpu_cores": [4],
        "ram_bandwidth": [90],
        "bus": ["pcie3x8"],
        "rope_scaling": [{"rope_type": "linear", "factor": 2}],
        "chat_template": [template],
        "override_generation_config": [{"temperature": 0.5}],
        "weights": ["link", "random"],
        "draft": [checkpoint("llama"), checkpoint("gpt2"), "builtin"],
        "lora": [
            {"one": adapter},
            {"two": adapter},
            {"one": adapter, "two": adapter},
            {"two": adapter, "one": adapter},
        ],
        "deterministic": [True],
        "activation_bits": [16, 8, 4],
        "candidates": [3],
        "tuning": [tuning],
    }
    assert set(inspect.signature(infc.compile).parameters) - set(changes) == {
        "model",
        "output",
        "cache_dir",
        "dump",
        "progress",
    }
    changes["cpu_libraries"] = [False]
    derived = {"builtin_draft", "machine", "may_join"}
    assert {field.name for field in dataclasses.fields(CompileOptions)} - set(changes) == derived
    variants = [{}, *({name: value} for name, values in changes.items() for value in values)]
    keys = [Build(checkpoint("llama"), **{"target": "cpu,cpu", **variant}).key for variant in variants]
    assert len(set(keys)) == len(variants)


def test_a_weight_byte_a_tokenizer_a_template_and_the_toolchain_change_the_key(
    checkpoint, copy_of, tmp_path, monkeypatch
):
    model, keys = copy_of(checkpoint("llama")), []

    def changed():
        keys.append(Build(model, "cpu").key)
        return len(set(keys)) == len(keys)

    source = shutil.copytree(
        inputs.PACKAGE_FOLDER, tmp_path / "infc", ignore=shutil.ignore_patterns("__pycache__")
    )
    assert changed()
    monkeypatch.setattr(inputs, "PACKAGE_FOLDER", source)
    assert Build(model, "cpu").key == keys[0]
    for file in "model.safetensors", "tokenizer.json", "chat_template.jinja", "generation_config.json":
        if file.endswith(".json"):
            (model / file).write_bytes((model / file).read_bytes() + b" ")
        else:
            flip_the_last_byte(model / file)
        assert changed(), file
    (model / "additional_chat_templates").mkdir()
    (model / "additional_chat_templates/default.jinja").write_text("{{ messages }}")
    assert changed()
    for file in "templates/triton/matmul/matmul.py.j2", "passes/fuse_rows.py":
        flip_the_last_byte(source / file)
        assert changed(), file
    installed = inputs.version
    for reader, package in (inputs, "torch"), (inputs, "transformers"), (cuda_backend, "triton"):
        monkeypatch.setattr(
            reader, "version", lambda name, new=package: "0" if name == new else installed(name)
        )
        assert changed(), package
    monkeypatch.setenv("CC", "cc -O1")
    assert changed()
    monkeypatch.setattr(CCompiler, "_run", lambda *arguments: "cc 99")
    assert changed()


@pytest.fixture(scope="module")
def own_cache(once, checkpoint):
    """The small Llama in q8_0, copied and linked, beside the cache that built them."""

    def build(folder):
        for weights in "copy", "link":
            support.compile_for_here(
                checkpoint("llama"),
                "cpu",
                folder / weights,
                quant="q8_0",
                weights=weights,
                cache_dir=folder / "cache",
            )

    return once("own-cache", build)


def test_a_moved_model_cache_and_home_with_new_file_times_rebuild_nothing(checkpoint, own_cache, tmp_path):
    model = shutil.copytree(checkpoint("llama"), tmp_path / "renamed", copy_function=shutil.copy)
    cache = shutil.copytree(own_cache / "cache", tmp_path / "moved", copy_function=shutil.copy)
    environment = os.environ | {"HOME": str(tmp_path), "PYTHONPROFILEIMPORTTIME": "1", "TRITON_DEBUG": "1"}
    arguments = "compile", model, "--target", "cpu", "--quant", "q8_0", "--cache-dir", cache
    key = infc_command(*arguments, "--print-key", env=environment).stdout
    assert key == Build(checkpoint("llama"), "cpu", quant="q8_0").key + "\n"
    done = infc_command(*arguments, "-o", tmp_path / "out", env=environment)
    assert "from the cache" in done.stderr and " torch\n" not in done.stderr and " numpy\n" in done.stderr
    moved, first = Artifact(tmp_path / "out").manifest, Artifact(own_cache / "copy").manifest
    assert (moved.model.name, moved.files) == ("renamed", first.files)


def test_truncated_entries_of_every_kind_are_rebuilt(checkpoint, own_cache, copy_of, tmp_path):
    cache = copy_of(own_cache / "cache")
    for kind, pattern in (
        ("artifacts", "model.ir"),
        ("weights", "packed.safetensors"),
        ("kernels", "library.so"),
    ):
        files = sorted(cache.glob(f"*/{kind}/*/files/{pattern}"), key=lambda path: path.stat().st_size)
        for file in files[: 1 if kind == "kernels" else None]:
            os.truncate(file, 100)
    support.compile_for_here(checkpoint("llama"), "cpu", tmp_path / "out", quant="q8_0", cache_dir=cache)
    assert list_files(tmp_path / "out") == list_files(own_cache / "copy")


def test_another_option_packs_no_weight_again(checkpoint, own_cache, copy_of, tmp_path, monkeypatch):
    monkeypatch.setattr(weight_packer, "write_tensors", None)
    monkeypatch.setattr(
        CCompiler,
        "_run",
        lambda self, arguments, folder, run=CCompiler._run: run(self, ["--version"], folder),
    )
    support.compile_for_here(
        checkpoint("llama"), "cpu,cpu", tmp_path / "out", quant="q8_0", cache_dir=copy_of(own_cache / "cache")
    )


def test_a_cache_that_cannot_be_written_costs_only_a_notice(
    checkpoint, own_cache, tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr(
        driver,
        "compile_model",
        lambda inputs, work: shutil.copytree(own_cache / "copy", work.folder, dirs_exist_ok=True),
    )
    support.compile_for_here(checkpoint("llama"), "cpu", tmp_path / "out", cache_dir="/proc/cache")
    assert "not writable" in caplog.text and list_files(tmp_path / "out") == list_files(own_cache / "copy")


def test_an_artifact_shares_no_file_with_the_cache_and_is_copied_only_if_it_differs(
    checkpoint, own_cache, copy_of, tmp_path
):
    def build():
        support.compile_for_here(checkpoint("llama"), "cpu", tmp_path / "out", quant="q8_0", cache_dir=cache)
        assert list_files(tmp_path / "out") == list_files(own_cache / "copy")
        return (tmp_path / "out").stat().st_ino

    cache = copy_of(own_cache / "cache")
    first = build()
    assert {path.stat().st_nlink for path in (tmp_path / "out").rglob("*") if path.is_file()} == {1}
    assert build() == first
    flip_the_last_byte(next((tmp_path / "out/weights").iterdir()))
    assert build() != first


def test_weights_beyond_the_caches_limit_go_straight_to_the_artifact(
    checkpoint, own_cache, copy_of, tmp_path, monkeypatch, caplog
):
    cache = copy_of(own_cache / "cache")
    for kind in "artifacts", "weights":
        shutil.rmtree(cache / "builds-v1" / kind)
    monkeypatch.setenv("INFC_CACHE_SIZE", "1KB")
    support.compile_for_here(checkpoint("llama"), "cpu", tmp_path / "out", quant="q8_0", cache_dir=cache)
    assert list_files(tmp_path / "out") == list_files(own_cache / "copy")
    assert "keeps only the kernels" in caplog.text
    assert {entry.kind for entry in BuildCache(cache).usage()} == {"kernels"}


def test_a_builds_notices_come_again_with_its_cache_entry(checkpoint, own_cache, copy_of, tmp_path, caplog):
    (tuning := tmp_path / "tuning.jsonl").write_text(support.measurement().model_dump_json())
    options = {"quant": "q8_0", "tuning": tuning, "cache_dir": copy_of(own_cache / "cache")}
    for _ in range(2):
        support.compile_for_here(checkpoint("llama"), "cpu", tmp_path / "out", **options)
        with Build(checkpoint("llama"), "cpu", **options).in_cache():
            pass
    assert caplog.text.count("No record in --tuning") == 4


def test_changing_one_card_compiles_only_its_kernels(cards_artifact, tmp_path, monkeypatch):
    """The stand-in for Triton fails, so that no cubin has to be built to see which are asked for."""

    def ask(self, order):
        raise infc.InfcError(f"asked for sm_{order.capability}")

    monkeypatch.setattr(TritonPool, "_ask_worker", ask)
    model = CASES[0].write_config(tmp_path / "model")
    options = {"quant": "q5_k", "kv": "fp8", "weights": "random", "candidates": 1}
    kept = Artifact(infc.compile(model, "rtx3090,cpu", tmp_path / "out", **options)).manifest
    assert kept.cards["rtx3090"] == Artifact(cards_artifact).manifest.cards["rtx3090"]
    with pytest.raises(infc.InfcError, match="asked for sm_80"):
        infc.compile(model, "rtx3090,a100", tmp_path / "out", **options)


@pytest.mark.parametrize(
    ("cause", "attempts"), [("RuntimeError: PassManager::run failed", 1), ("No space left on device", 2)]
)
def test_only_a_failure_that_would_recur_is_cached(tmp_path, monkeypatch, cause, attempts):
    asked = []

    def ask(self, order):
        asked.append(order)
        raise CompileError(cause)

    monkeypatch.setattr(TritonPool, "_ask_worker", ask)
    for _ in range(2):
        with pytest.raises(CompileError, match=cause):
            TritonPool(BuildCache(tmp_path)).compile(CompileRequest("", "kernel", 86, 4, 3))
    assert len(asked) == attempts


def answer(artifact, **options):
    with infc.Engine(artifact, **options) as engine:
        return support.answers([engine.generate("abc", max_tokens=8, logprobs=True)])


def test_linked_weights_are_packed_once_and_give_the_copys_answer(
    checkpoint, own_cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("INFC_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", "/absent")
    assert [path.name for path in (own_cache / "link/weights").iterdir()] == ["constants.safetensors"]
    with pytest.raises(infc.InfcError, match=r"no hub name\. Give that folder with --weights-from"):
        answer(own_cache / "link")
    expected = answer(own_cache / "copy")
    assert answer(own_cache / "link", weights_from=checkpoint("llama")) == expected
    assert {entry.kind for entry in BuildCache().usage()} == {"weights"}
    # As in a container's image.
    monkeypatch.setattr(BuildCache, "is_writable", lambda self: False)
    assert answer(own_cache / "link") == expected
    opened = Artifact(own_cache / "link")
    pack_linked_weights(opened, "model")
    assert BuildCache().prune(0)[0] == 0
    del opened
    gc.collect()
    assert BuildCache().prune(0)[0]
    with pytest.raises(infc.InfcError, match=r"is not writable\. Give --cache-dir"):
        answer(own_cache / "link", weights_from=checkpoint("llama"))


def test_other_weights_are_refused_even_when_the_cache_has_the_right_ones(
    checkpoint, own_cache, copy_of, tmp_path
):
    other, linked = copy_of(checkpoint("llama")), own_cache / "link"
    assert (
        infc_command("inspect", linked, "--verify", "--weights-from", other / "model.safetensors").returncode
        == 0
    )
    flip_the_last_byte(other / "model.safetensors")
    for command in (
        ["run", linked, "-p", "a", "--cache-dir", own_cache / "cache"],
        ["inspect", linked, "--verify"],
    ):
        assert_refused(
            infc_command(*command, "--weights-from", other), "model.safetensors is not the file", "SHA-256"
        )
    with pytest.raises(infc.InfcError, match=r"There is no model\.safetensors in"):
        answer(linked, weights_from=tmp_path)
    with pytest.raises(infc.InfcError, match="not compiled with --weights link"):
        answer(own_cache / "copy", weights_from=other)


def test_run_takes_a_model_through_the_cache(checkpoint, own_cache, copy_of):
    question = "-p", "hi", "-n", 6, "--json", "--device", "cpu"
    done = infc_command(
        "run", checkpoint("llama"), "--quant", "q8_0", "--cache-dir", copy_of(own_cache / "cache"), *question
    )
    assert "Tracing" not in done.stderr and json.loads(done.stdout)["token_ids"]
    assert done.stdout == infc_command("run", own_cache / "copy", *question).stdout
    assert_refused(
        infc_command("run", own_cache / "copy", "--quant", "q4_k", *question),
        "--quant is chosen when compiling",
    )


def test_a_name_that_is_no_folder_is_tried_on_the_hub_even_if_its_owner_is_a_folder(tmp_path):
    (tmp_path / "owner").mkdir()
    done = infc_command(
        "run", "owner/model", "-p", "a", cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert_refused(done, "is not an artifact", "the hub did not supply it")


@pytest.mark.slow
def test_two_cold_builds_in_other_folders_and_homes_have_the_same_bytes(checkpoint, tmp_path):
    def start(home, **more):
        model = shutil.copytree(checkpoint("llama"), home / "model")
        environment = {"HOME": str(home), "PATH": os.environ["PATH"], "PYTHONPATH": str(support.ROOT), **more}
        flags = "--target", "rtx4090", "--quant", "q8_0", "--deterministic", "-o", "out"
        return subprocess.Popen(
            [sys.executable, "-m", "infc", "compile", model, *flags], cwd=home, env=environment
        )

    homes = tmp_path / "one", tmp_path / "another home"
    builds = start(homes[0], PYTHONHASHSEED="1"), start(homes[1], PYTHONHASHSEED="2", DISABLE_PTXAS_OPT="1")
    assert [build.wait(400) for build in builds] == [0, 0]
    assert list_files(homes[0] / "out") == list_files(homes[1] / "out")
