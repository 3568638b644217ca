"""`infc compile ARTIFACT`"""

import json
import re
from dataclasses import replace

import pytest
from click.testing import CliRunner

import infc
import support
from infc.artifact.reader import Artifact
from infc.artifact.schema.kernels import TuningRanking
from infc.cli import infc as cli
from infc.compiler.backends.base import measured_configs
from infc.compiler.build import create_build
from infc.compiler.caching.lineage import with_lineage
from infc.compiler.lowering.kernels import lower
from infc.compiler.stored_ir import stored_programs
from infc.files.folders import list_files
from infc.targets.records import append_record
from infc.templates.c.configs import cpu_jobs_for
from infc.templates.jobs import templates_digest


def but_lineage(folder):
    return Artifact(folder).manifest.model_dump(exclude={"lineage"})


def test_with_nothing_new_it_is_the_same_bytes(cpu_artifact, tmp_path):
    assert list_files(infc.compile(cpu_artifact, output=tmp_path / "new")) == list_files(cpu_artifact)


@pytest.mark.parametrize("fixture", ["whole_artifact", "hybrid_artifact", "window_artifact"])
def test_so_it_is_with_drafts_stages_and_every_kind_of_cache(request, tmp_path, fixture):
    old = request.getfixturevalue(fixture)
    assert list_files(support.compile_for_here(old, output=tmp_path / "new")) == list_files(old)


@pytest.mark.slow
def test_for_other_targets_it_is_what_the_model_would_give(cards_artifact, tmp_path):
    on_cpu = infc.compile(cards_artifact, "cpu", tmp_path / "cpu")
    assert not Artifact(on_cpu).manifest.cards and not (on_cpu / "kernels/rtx3090").exists()
    assert but_lineage(infc.compile(on_cpu, "rtx3090,rtx5090", tmp_path / "cards")) == but_lineage(
        cards_artifact
    )


def test_options_stay_until_new_ones_are_given(staged_artifact, tmp_path):
    def build(source, name, **options):
        manifest = Artifact(support.compile_for_here(source, output=tmp_path / name, **options)).manifest
        ends = [stage.layers[1] for stage in manifest.program.stages]
        return ends, manifest.planning.by_hand, manifest.deterministic, manifest.candidates

    assert build(staged_artifact, "a", deterministic=True, candidates=3) == ([1, 4], True, True, 3)
    assert build(tmp_path / "a", "b", split=[3, 1]) == ([3, 4], True, True, 3)
    assert build(tmp_path / "b", "c", target="cpu", deterministic=False) == ([4], False, False, 3)
    with support.one_c_library():
        for flags, expected in ([], True), (["--no-deterministic"], False):
            CliRunner().invoke(cli, ["compile", str(tmp_path / "a"), "-o", str(tmp_path / "d"), *flags])
            assert Artifact(tmp_path / "d").manifest.deterministic == expected


def test_a_planned_split_stays_for_the_sake_of_the_disk_cache(staged_artifact, copy_of, tmp_path):
    support.rewrite_manifest(
        old := copy_of(staged_artifact), lambda document: document["planning"].update(by_hand=False)
    )
    kept, planned = (
        Artifact(support.compile_for_here(old, target, tmp_path / "new")).manifest.program.stages[0].layers
        for target in (None, "cpu,cpu")
    )
    assert (kept, planned) == ((0, 1), (0, 2))


@pytest.mark.parametrize(
    "flag",
    [
        "--quant q8_0",
        "--quant-override a=q8_0",
        "--kv f16",
        "--force-kv",
        "--max-context 64",
        "--rope-scaling {}",
        f"--chat-template {__file__}",
        "--weights copy",
        "--draft builtin",
        "--lora a=b",
    ],
    ids=lambda flag: flag.split()[0],
)
def test_an_option_that_needs_the_model_is_refused_by_name(cpu_artifact, tmp_path, flag):
    done = CliRunner().invoke(
        cli, ["compile", str(cpu_artifact), "-o", str(tmp_path / "new"), *flag.split(" ", 1)]
    )
    assert done.exit_code == 2 and f"Leave out {flag.split()[0]}," in done.stderr
    assert not any(tmp_path.iterdir())


def test_it_can_replace_its_source_and_then_copies_no_weights(cpu_artifact, copy_of, tmp_path):
    artifact, weights = copy_of(cpu_artifact), "weights/layer0.safetensors"
    inode = (artifact / weights).stat().st_ino
    beside = infc.compile(artifact, "cpu,cpu", tmp_path / "beside")
    with pytest.raises(infc.InfcError, match=r"(?s)does not fit.*source model"):
        infc.compile(artifact, "cpu:1MB", artifact)
    with pytest.raises(infc.InfcError, match="-o is inside the artifact"):
        infc.compile(artifact, output=artifact / "new")
    assert list_files(artifact) == list_files(cpu_artifact)
    assert list_files(infc.compile(artifact, "cpu,cpu", artifact)) == list_files(beside)
    # Writing over the files of one artifact must never reach another.
    assert (artifact / weights).stat().st_ino == inode != (beside / weights).stat().st_ino
    assert support.alone(artifact, [{"prompt": "a", "max_tokens": 4, "temperature": 0}])[0].token_ids == (
        support.alone(cpu_artifact, [{"prompt": "a", "max_tokens": 4, "temperature": 0}])[0].token_ids
    )


def test_it_is_cached_by_content_and_damaged_weights_are_still_found(cpu_artifact, copy_of, tmp_path):
    first, second = (create_build(each, target="cpu:3GB") for each in (cpu_artifact, copy_of(cpu_artifact)))
    assert list_files(first.write(tmp_path / "first")) == list_files(second.write(tmp_path / "second"))
    assert (first.was_cached, second.was_cached) == (False, True)
    assert first.key != create_build(cpu_artifact, target="cpu:3GB", candidates=3).key
    file = tmp_path / "cpu/weights/head.safetensors"
    file.write_bytes(bytes(file.stat().st_size))
    with pytest.raises(infc.InfcError, match=r"head.safetensors does not match"):
        second.write(tmp_path / "third")


def test_the_default_folder_is_here_whatever_the_models_name(cpu_artifact, copy_of, tmp_path, monkeypatch):
    support.rewrite_manifest(
        old := copy_of(cpu_artifact),
        lambda document: document["programs"]["model"]["model"].update(name="../a/b"),
    )
    monkeypatch.chdir(tmp_path)
    assert infc.compile(old).resolve().parent == tmp_path.resolve()


CODE = json.dumps("0); abort(")


@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [
        (r"value=[^,>]+", f"value={CODE}"),
        (r"value=[^,>]+", f"value=[{CODE}]"),
        (r"value=[^,>]+", f"value={{{CODE}:1}}"),
        (r"scale=[^,>]+", f"scale={CODE}"),
        (r"window=[^,>]+", f"window={CODE}"),
        (r'by="positions"', f"by={CODE}"),
        (r'role="keys"', f"role={CODE}"),
        (r"= rsqrt\(", "= abort("),
        (r"= linear <", "= abort <"),
        (r"packed\.f32", "packed.f16"),
        (r"(?s)func head.*", ""),
        (r"(?s).*", ""),
    ],
    ids=range(12),
)
def test_nothing_but_numbers_and_known_words_gets_from_the_ir_to_source(
    cpu_artifact, copy_of, pattern, replacement
):
    file = (old := copy_of(cpu_artifact)) / "model.ir"
    text, count = re.subn(pattern, replacement, file.read_text())
    file.write_text(text)
    support.rewrite_manifest(old)
    with pytest.raises(infc.InfcError, match="is damaged: the IR"):
        infc.compile(old, output=old)
    assert count


def test_names_stay_out_of_source_and_a_card_is_checked(cpu_artifact, copy_of, tmp_path):
    file = (old := copy_of(cpu_artifact)) / "model.ir"
    file.write_text(re.sub(r'(cache="|tensor="|func )', r"\1planted", file.read_text()))

    def plant(document):
        document["programs"]["model"]["model"].update(name="planted", architecture="planted")
        program = document["programs"]["model"]
        program["caches"] = {"planted" + name: cache for name, cache in program["caches"].items()}

    support.rewrite_manifest(old, plant)
    new = infc.compile(old, output=tmp_path / "new")
    assert (new / "kernels/cpu/kernels.c").read_text() == (cpu_artifact / "kernels/cpu/kernels.c").read_text()
    support.rewrite_manifest(old, lambda document: document["planning"].update(cards=[{"name": "../a"}]))
    with pytest.raises(infc.InfcError, match="its cards are not valid"):
        infc.compile(old, output=new)


@pytest.mark.parametrize(
    ("before", "after", "shares_pages"),
    [
        ({}, {"candidates": 5}, True),
        ({}, {"activation_bits": 4}, False),
        ({}, {"deterministic": True}, False),
        ({"deterministic": True}, {"candidates": 5}, False),
    ],
)
def test_cards_share_pages_only_with_the_same_arithmetic(cards_artifact, before, after, shares_pages):
    old = Artifact(cards_artifact)
    old.manifest = old.manifest.model_copy(update=before)
    lineage = with_lineage(old.manifest.model_copy(update=after), old).lineage
    assert (lineage.cpu, lineage.cards) == (old.checksum, old.checksum if shares_pages else None)


def test_no_pages_are_shared_if_their_caches_change_places(cpu_artifact):
    old = Artifact(cpu_artifact)
    embedding, *layers, head = old.manifest.program.blocks
    program = old.manifest.program.model_copy(update={"blocks": (embedding, *layers[::-1], head)})
    lineage = with_lineage(old.manifest.model_copy(update={"programs": {"model": program}}), old).lineage
    assert lineage.cpu is lineage.cards is None


@pytest.fixture
def job(cpu_artifact):
    kernels = stored_programs(Artifact(cpu_artifact))["model"].kernels.functions
    return next(job for each in kernels for job in cpu_jobs_for(lower(each, support.CONTEXT)))


def test_an_older_record_guides_the_fields_that_it_has(job):
    def chosen(templates, config):
        return measured_configs(job, TuningRanking(templates=templates, fastest=(config,)))[0]

    assert chosen("older", {"task_rows": 64, "gone": 1}) == [replace(job.configs[0], task_rows=64)]
    assert chosen("older", {"gone": 1}) == chosen(templates_digest("c"), {"task_rows": 64}) == []


@pytest.mark.slow
def test_tuning_is_taken_and_kept(cpu_artifact, job, tmp_path):
    timings = [{"config": job.configs[-1].settings, "seconds": 1}]
    append_record(records := tmp_path / "tuning.jsonl", support.measurement(job=job.name, timings=timings))
    tuned = support.compile_for_here(cpu_artifact, output=tmp_path / "tuned", tuning=records)
    moved = support.compile_for_here(tuned, "cpu,cpu", tmp_path / "moved")
    for artifact in tuned, moved:
        config = Artifact(artifact).manifest.cpu.kernels[job.kernel.name].config
        assert all(config[f"{job.part}_{name}"] == value for name, value in job.configs[-1].settings.items())
