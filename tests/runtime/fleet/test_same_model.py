"""A prefill worker must hold the replicas' model."""

import json

import pytest
from click.testing import CliRunner

import infc
import support
from adapter_support import write_adapter
from infc.artifact.reader import Artifact
from infc.cli import infc as cli
from infc.runtime.fleet.same_model import check_match


def test_a_merged_adapter_with_equal_norms_is_refused(cpu_artifact, merged_artifact):
    done = CliRunner().invoke(cli, ["run", str(cpu_artifact), "--prefill", str(merged_artifact), "-p", "a"])
    assert done.exit_code == 2 and "has other weights than" in done.stderr


def test_another_format_of_one_checkpoint_is_accepted_and_of_another_is_not(
    cpu_artifact, merged_artifact, copy_of
):
    def in_another_format(document):
        document["programs"]["model"]["weights"]["model.layers.0.mlp.up_proj.weight"]["format"] = "q8_0"

    ours, theirs = map(copy_of, (cpu_artifact, merged_artifact))
    for folder in ours, theirs:
        support.rewrite_manifest(folder, in_another_format)
    check_match(Artifact(cpu_artifact), Artifact(ours))
    with pytest.raises(infc.InfcError, match="has other weights than"):
        check_match(Artifact(cpu_artifact), Artifact(theirs))


def test_artifacts_that_name_no_source_match_by_their_weights(cpu_artifact, merged_artifact, copy_of):
    """Those that were migrated from format 4 name none."""
    ours, theirs = map(copy_of, (cpu_artifact, merged_artifact))
    for folder in ours, theirs:
        support.rewrite_manifest(folder, lambda document: document.update(source=None))
    check_match(Artifact(cpu_artifact), Artifact(ours))
    with pytest.raises(infc.InfcError, match="has other weights than"):
        check_match(Artifact(ours), Artifact(theirs))


@pytest.mark.slow
def test_formats_contexts_and_shards_may_differ_and_nothing_that_changes_a_page(
    checkpoint, llama, cpu_artifact, merged_artifact, copy_of, tmp_path
):
    def compiled(model, name="other", **options):
        return Artifact(support.compile_for_here(model, "cpu", tmp_path / name, **options))

    def refuse(one, other, problem):
        with pytest.raises(infc.InfcError, match=f"{problem} than"):
            check_match(one, other)

    ours, model = Artifact(cpu_artifact), copy_of(checkpoint("llama"))
    check_match(ours, compiled(model, quant="q8_0", max_context=64))
    refuse(
        ours,
        compiled(merged_artifact.with_name("merged-model"), quant="q8_0", max_context=64),
        "other weights",
    )
    llama.save_pretrained(shards := tmp_path / "shards", max_shard_size="100KB")
    support.save_tokenizer(shards)
    check_match(ours, compiled(shards))

    scaled = {"rope_scaling": {"rope_type": "linear", "factor": 2}, "max_context": support.CONTEXT}
    refuse(ours, compiled(model, **scaled), "other rotary or position tables")
    first, second = (
        compiled(
            model, f"adapted-{alpha}", lora={"a": write_adapter(tmp_path / str(alpha), lora_alpha=alpha)}
        )
        for alpha in (1, 2)
    )
    refuse(first, second, "other weights")
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.01}))
    refuse(ours, compiled(model), "other settings")
