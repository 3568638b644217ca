"""What the release made still serves: artifacts, disk caches and tuning records."""

import json
import os
import platform
import shlex
import subprocess
import sys

import pytest
from click.testing import CliRunner

import infc
import support
from infc.artifact.layout import KERNEL_IR
from infc.artifact.reader import Artifact
from infc.cli import infc as cli
from infc.compiler.backends.base import measured_configs
from infc.compiler.lowering.kernels import lower
from infc.compiler.planning.program import Signature, plan_program
from infc.compiler.rebuild import Rebuild
from infc.compiler.stored_ir import module_from_calls, stored_programs
from infc.files.folders import describe_file, list_files
from infc.ir.parser import parse_module
from infc.passes.plan_buffers import plan_buffers
from infc.runtime.loading import migration
from infc.simulator.driver import SimulatedDriver
from infc.targets.records import newest_records, read_records
from infc.templates.c.configs import cpu_jobs_for
from infc.utils.progress import silent
from infc.weights.loader import pack_linked_weights
from infc.weights.weight_packer import packed_entries

CACHED = 48
"""The full pages of the prompt's 50 tokens."""


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check_answers(artifact, expected, **options):
    """Returns the cached tokens of the first request."""
    with infc.Engine(artifact, **{"device": "cpu", "kv_memory": "8MB"} | options) as engine:
        found = [engine.generate(**each["request"]) for each in expected]
    assert [each.token_ids for each in found] == [each["tokens"] for each in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert [each.logprob for each in ours.logprobs] == pytest.approx(theirs["logprobs"], abs=1e-5)
    return found[0].usage.cached_tokens


@pytest.mark.parametrize("name", ["plain", slow("linked"), slow("draft"), slow("builtin"), slow("adapter")])
def test_it_compiles_to_one_with_the_same_tokens_and_disk_cache(released, answers, copy_of, tmp_path, name):
    new = infc.compile(old := copy_of(released / name), output=tmp_path / "new")
    assert list_files(old) == list_files(released / name)
    old.rename(tmp_path / "gone")
    options = {"weights_from": released / "linked-model"} if name == "linked" else {}
    assert Artifact(new).manifest.format_version == 5
    assert check_answers(new, answers[name], **options) == 0
    pages = copy_of(released / f"{name}-pages")
    assert check_answers(new, answers[name], disk_cache=pages, **options) == CACHED


@pytest.mark.parametrize("name", ["draft", "builtin"])
def test_a_drafts_ir_is_recovered_from_its_calls(released, name):
    old = Artifact(released / name, to_run=False)
    program = old.manifest.programs["draft"]
    module = module_from_calls(program, parse_module(old.text(KERNEL_IR)))
    again = plan_program(plan_buffers(module, None), Signature("draft"), program.model).program
    assert (again.blocks, again.outputs) == (program.blocks, program.outputs)
    assert (again.buffers, again.caches) == (program.buffers, program.caches)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["draft", "builtin"])
def test_a_migrated_draft_still_drafts(released, answers, name):
    with infc.Engine(released / name, speculate="draft", kv_memory="8MB") as engine:
        found = engine.generate(**answers[name][0]["request"])
    assert found.token_ids == answers[name][0]["tokens"] and found.usage.drafted_tokens
    if name == "draft":
        # It is the model itself.
        assert found.usage.accepted_tokens == found.usage.drafted_tokens


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "target", "options"),
    [("linked", "cpu", {"quant": "q4_0", "weights": "link"}), support.exhaustive("h100", "h100", {})],
    ids=["cpu", "h100"],
)
def test_it_gets_the_plan_and_the_kernels_of_a_fresh_build(released, tmp_path, name, target, options):
    only_migrated = {"links": {"__all__": {"format4_recipes"}}}
    fresh, migrated = (
        Artifact(each).manifest.model_dump(include={"programs", "kernels", "links"}, exclude=only_migrated)
        | {"files": list_files(each / "kernels" / target)}
        for each in (
            infc.compile(released / "linked-model", target, tmp_path / "fresh", **options),
            infc.compile(released / name, target, tmp_path / "migrated"),
        )
    )
    assert migrated == fresh


@pytest.mark.slow
def test_a_quantiser_is_kept_unless_it_is_for_another_machine(released, answers, copy_of, tmp_path):
    """The weights that it has packed stay in the cache under its hash."""
    old, model = copy_of(released / "linked"), released / "linked-model"
    if platform.machine() == "x86_64":
        kept = infc.compile(old, output=tmp_path / "kept")
        assert list_files(kept / "kernels/quantizer") == list_files(old / "kernels/quantizer")
    support.rewrite_manifest(old, lambda document: document["quantizers"][0].update(machine="another"))
    assert {each.machine for each in migration.open_artifact(old).manifest.quantizers} == {platform.machine()}
    check_answers(old, answers["linked"], weights_from=model)


PACKED_BY_THE_RELEASE = {
    "00ebde875cf3d2a8aa0f5704b61c58823973f15905db06d98d8248078bb6a65a": "2712fdf609bc36de",
    "60203919350cfe7fc2dc0a1f04c34d12fc5dcb40b2c3c86919e3877fd86863fa": "a7ada0bbb85f3062",
    "da208a766020a08a99e38d932433a22ad944bb36e6883dacc62c11b4d6364afa": "638dbb521cc66a01",
}
"""The build cache's keys for the linked artifact's weights with the AVX2 quantiser, and how their hashes start."""


@pytest.mark.slow
def test_linked_weights_have_the_bytes_and_the_cache_keys_of_the_release(released):
    """After its first load, a linked artifact may have nothing but the cache."""
    artifact = migration.open_artifact(released / "linked", [released / "linked-model"])
    hashes = {artifact.digest_of(name).sha256[:16] for name in pack_linked_weights(artifact, "model")}
    assert hashes == set(PACKED_BY_THE_RELEASE.values())
    quantizer = Artifact(released / "linked", to_run=False).digest_of("kernels/quantizer/avx2.so").sha256
    entries = packed_entries(artifact.manifest.program.weights, artifact.manifest.links["model"], quantizer)
    assert {key for _, key, _ in entries} == PACKED_BY_THE_RELEASE.keys()


def test_an_engine_migrates_through_the_cache_with_one_notice(released, answers, copy_of, shared, caplog):
    old, pages = copy_of(released / "plain"), copy_of(released / "encrypted-pages")
    assert check_answers(old, answers["plain"], disk_cache=pages, disk_cache_key="passphrase") == CACHED
    check_answers(old, answers["plain"], replicas=2, prefill=old, prefill_from=16)
    [notice] = caplog.messages
    assert f"infc compile {old} -o {old}-format5.infc" in notice
    assert list_files(old) == list_files(released / "plain")
    opened = migration.open_artifact(old)
    built = opened.path_of("model.ir").parent
    assert built.is_relative_to(shared / "cache") and not list(built.rglob("*.safetensors"))
    (old / "weights/head.safetensors").write_bytes(b"")
    with pytest.raises(infc.InfcError, match=f"{old}/weights/head.safetensors has 0 bytes"):
        infc.Engine(old)


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "-p", "Hi", "-n", "2"],
        slow(["eval", "--text", support.ROOT / "README.md", "--chunks", "1"]),
        slow(["bench", "--profile", "--prompt-tokens", "16", "--output-tokens", "4"]),
        slow(["bench", "--requests", "1", "--prompt-tokens", "16", "--output-tokens", "4"]),
        slow(["selftest"]),
        ["tune", "--only", "attention", "--candidates", "1"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_every_command_that_runs_an_artifact_migrates_it(
    released, copy_of, tmp_path, monkeypatch, caplog, arguments
):
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(cli, [arguments[0], str(copy_of(released / "plain")), *map(str, arguments[1:])])
    assert done.exit_code == 0, done.output
    assert caplog.text.count("has format version 4") == 1


@pytest.mark.slow
def test_a_runtime_alone_prints_a_command_that_works_and_imports_no_torch(released, answers, tmp_path):
    (old := tmp_path / "-it's $old.infc").symlink_to(released / "plain")
    script = "import sys; sys.modules['triton'] = None; from infc.cli import main; main()"
    command = [sys.executable, "-c", script, "serve", old]
    done = subprocess.run(command, cwd=support.ROOT, capture_output=True, text=True, timeout=60)
    support.assert_refused(done, "format version 4")
    _, *arguments = shlex.split(done.stderr.splitlines()[-1])
    done = support.infc_command(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "jinja2" in imported
    assert not imported & {"torch", "transformers", "triton", "onnx", "gguf"}
    check_answers(done.stdout.strip(), answers["plain"])


@pytest.mark.slow
def test_a_cluster_is_sent_the_new_kernels_and_the_old_weights(released):
    from infc.runtime.cluster.files import files_of

    files = files_of(migration.open_artifact(released / "plain"), silent)
    assert all(describe_file(path) == stored for path, stored in files.values())
    assert {name.partition("/")[0] for name, (path, _) in files.items() if released in path.parents} == {
        "weights"
    }


def test_with_no_c_compiler_the_error_has_the_command(released, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(infc.InfcError, match=r"(?s)no C compiler.*\n  infc compile .*/plain -o "):
        infc.Engine(released / "plain")


def test_its_own_kernels_never_run_but_it_can_be_read(released):
    with pytest.raises(infc.InfcError, match="format version 4"):
        Artifact(released / "h100")
    done = CliRunner().invoke(cli, ["inspect", str(released / "h100"), "--verify", "--kernels", "--tensors"])
    assert done.exit_code == 0 and "sm_90" in done.stdout and "infc compile" in done.stderr
    summary = json.loads(CliRunner().invoke(cli, ["inspect", str(released / "plain"), "--json"]).stdout)
    assert (summary["format_version"], summary["split"]) == (4, "hand")
    done = CliRunner().invoke(cli, ["tokenize", str(released / "plain")], input='"<end>"\n')
    assert json.loads(done.stdout) == [support.BEGIN, support.END_OF_TURN]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "hits"), [("h100", 0), support.exhaustive("rtx4090", CACHED)])
def test_pages_that_an_sm_90_card_wrote_are_never_served(released, answers, copy_of, tmp_path, name, hits):
    pages, old = copy_of(released / f"{name}-pages"), released / name
    new = infc.compile(old, output=tmp_path / "new", candidates=1)
    on_card = {
        "driver": SimulatedDriver.for_artifacts,
        "max_batch": 2,
        "speculate": "off",
        "kv_memory": "8MB",
    }
    with infc.Engine(new, disk_cache=pages, **on_card) as engine:
        found = engine.generate(**answers[name][0]["request"] | {"max_tokens": 2})
    assert (found.usage.cached_tokens, found.token_ids) == (hits, answers[name][0]["tokens"][:2])
    assert check_answers(new, answers[name], disk_cache=pages) == CACHED
    before, after = Artifact(old, to_run=False).manifest, Artifact(new).manifest
    assert [(each.target, each.memory) for each in after.program.stages] == [
        (each.target, each.memory) for each in before.program.stages
    ]


@pytest.mark.slow
def test_nor_are_they_after_a_build_for_other_devices(released, tmp_path):
    """A replica on the CPU may hold pages that a card computed, under its prefill artifact's identity on cards."""
    old = Artifact(released / "h100", to_run=False)
    once = infc.compile(old.path, "cpu", tmp_path / "once")
    for new in map(Artifact, (once, infc.compile(once, "cpu:4GB", tmp_path / "twice"))):
        assert new.identity(batch_invariant=True) == old.checksum != new.identity(batch_invariant=False)


@pytest.mark.parametrize("given", [True, False], ids=["records", "artifact"])
def test_tuning_still_guides_the_kernels_that_are_the_same(released, given):
    """From the file of records, or from an artifact that was built with it."""
    records = newest_records(read_records(released / "tuning.jsonl"))
    source = Artifact(released / ("plain" if given else "tuned"), to_run=False)
    rankings = Rebuild(source, tuning=released / "tuning.jsonl" if given else None)._settings.rankings["cpu"]
    kernels = (lower(each, support.CONTEXT) for each in stored_programs(source)["model"].kernels.functions)
    jobs = [job for kernel in kernels for job in cpu_jobs_for(kernel) if job.name.startswith("linear")]
    chosen = {job.name: measured_configs(job, rankings[job.name])[0][0] for job in jobs}
    assert all(config.settings == records[name].ranked()[0].config for name, config in chosen.items())
    assert any(chosen[job.name] != job.configs[0] for job in jobs)


@pytest.mark.slow
def test_a_tuned_artifact_stays_tuned_through_two_builds(released, answers, tmp_path, caplog):
    once = infc.compile(released / "tuned", output=tmp_path / "once")
    assert "only guide the choice" in caplog.text
    twice = infc.compile(once, "cpu", tmp_path / "twice")
    before, after = (
        Artifact(each, to_run=False).manifest.cpu.kernels for each in (released / "tuned", twice)
    )
    linear = [name for name in before if name.startswith("linear")]
    assert linear and all(
        (after[name].config, after[name].tuned) == (before[name].config, "estimated") for name in linear
    )
    check_answers(twice, answers["plain"])


def test_the_old_default_of_eight_bits_for_prompts_is_chosen_again(released, tmp_path):
    old = released / "plain"
    assert Artifact(old, to_run=False).manifest.activation_bits == 8
    assert Artifact(infc.compile(old, output=tmp_path / "new")).manifest.activation_bits == 16
    assert (
        Artifact(infc.compile(old, output=tmp_path / "new", activation_bits=8)).manifest.activation_bits == 8
    )


def test_a_manifest_that_cannot_be_migrated_is_called_damaged(released, copy_of):
    support.rewrite_manifest(
        old := copy_of(released / "plain"), lambda document: document["programs"]["model"].pop("head")
    )
    with pytest.raises(infc.InfcError, match="is damaged: it does not have the fields of format 4"):
        Artifact(old, to_run=False)
