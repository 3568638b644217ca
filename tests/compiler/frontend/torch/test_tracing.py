import json
import os
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from transformers.models.llama.modeling_llama import LlamaMLP

import support
from infc.compiler.frontend.registry import open_model
from infc.errors import InfcError
from infc.files.safetensors import read_header
from support import read_source

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def one_tensor(**changes):
    header = json.dumps({"odd": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]} | changes}).encode()
    data = len(header).to_bytes(8, "little") + header + bytes(4)
    return lambda folder: (folder / "model.safetensors").write_bytes(data)


def lose_a_shard(folder):
    (folder / "model.safetensors").rename(folder / "first.safetensors")
    index = {"weight_map": {"a": "first.safetensors", "b": "second.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def test_three_shards_give_the_same_weights_as_one_file(checkpoint, llama, tmp_path):
    llama.save_pretrained(tmp_path, max_shard_size="150KB")
    shards = sorted(tmp_path.glob("*.safetensors"))
    assert len(shards) >= 3
    whole, sharded = read_source(checkpoint("llama")), read_source(tmp_path)
    assert whole.weight_sources.keys() == sharded.weight_sources.keys()
    for weight in (op for op in whole.module.functions[0].ops if "tensor" in op.attributes):
        np.testing.assert_array_equal(
            support.source_values(tmp_path, sharded, weight),
            support.source_values(checkpoint("llama"), whole, weight),
        )
    shards[1].unlink()
    with pytest.raises(InfcError, match=f"shard {shards[1].name} is not in"):
        read_source(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / "model.safetensors", 50_000), "truncated: it has 50,000 of"),
        (
            lambda folder: os.truncate(folder / "model.safetensors", 0),
            "truncated or is not a safetensors file",
        ),
        (
            lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
            "pickled weights",
        ),
        (lambda folder: (folder / "model.safetensors").rename(folder / "4bit.safetensors"), "Rename it"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: os.truncate(folder / "tokenizer.json", 1000), "tokenizer.json is not valid JSON"),
        *(
            (lambda folder, name=name: (folder / name).write_text(POINTER), f"{name} is a Git LFS pointer")
            for name in ("model.safetensors", "config.json", "tokenizer.json")
        ),
        (lose_a_shard, "shard second.safetensors is not in"),
        (one_tensor(dtype="Q4"), r"model.safetensors has .* type .*'odd' \(Q4\)"),
        (one_tensor(shape=[2**60, 2**60]), "model.safetensors, the size of 'odd' does not match"),
        (one_tensor(shape=[2**40], data_offsets=[0, 2**42]), "model.safetensors is truncated"),
        (one_tensor(shape=[-1]), "model.safetensors has a damaged safetensors header"),
    ],
)
def test_a_damaged_file_is_refused_before_anything_is_hashed(checkpoint, copy_of, damage, message):
    damage(folder := copy_of(checkpoint("llama")))
    with pytest.raises(InfcError, match=message):
        open_model(str(folder), True, store=None, progress=None)


def test_a_damaged_file_exits_2_before_torch_is_imported(checkpoint, copy_of, tmp_path):
    ((folder := copy_of(checkpoint("llama"))) / "model.safetensors").write_text(POINTER)
    command = [sys.executable, "-X", "importtime", "-m", "infc", "compile", folder, "--target", "cpu"]
    done = subprocess.run(
        [*command, "-o", tmp_path / "out"], capture_output=True, text=True, cwd=support.ROOT
    )
    support.assert_refused(done, "model.safetensors is a Git LFS pointer", "git lfs pull")
    assert "torch" not in done.stderr and "transformers" not in done.stderr


def test_a_pointer_in_place_of_a_file_that_is_not_read_does_no_harm(checkpoint, copy_of):
    ((folder := copy_of(checkpoint("llama"))) / "tokenizer.model").write_text(POINTER)
    assert read_source(folder).text == read_source(checkpoint("llama")).text


TENSORS = st.dictionaries(
    st.sampled_from(["", "a.b", "é\n", '"', "dtype"]),
    arrays(st.sampled_from(["f4", "f2", "i4", "u1", "i8"]), array_shapes(min_dims=0, max_side=3)),
    min_size=1,
    max_size=3,
)


@given(TENSORS)
def test_the_header_parser_finds_what_the_safetensors_library_wrote(tmp_path_factory, tensors):
    (file := tmp_path_factory.getbasetemp() / "written").write_bytes(safetensors.numpy.save(tensors))
    found = {name: tensor.map() for name, tensor in read_header(file, "").items()}
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name], tensor, strict=True)


@given(
    st.integers(0, 140),
    st.integers(0, 3),
    st.binary(max_size=3) | st.integers().map(b"%d".__mod__),
)
def test_a_changed_header_is_refused_or_lies_inside_its_file(tmp_path_factory, place, removed, added):
    data = bytearray(safetensors.numpy.save({"a": np.ones((2, 3), "f4"), "b": np.ones(5, "u1")}))
    data[:8] = (int.from_bytes(data[:8], "little") + len(added) - removed).to_bytes(8, "little")
    data[place : place + removed] = added
    (file := tmp_path_factory.getbasetemp() / "changed").write_bytes(data)
    try:
        tensors = read_header(file, "")
    except InfcError as error:
        assert str(file) in str(error)
    else:
        assert all(tensor.offset + tensor.map().nbytes <= len(data) for tensor in tensors.values())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: (folder / "tokenizer.json").write_text("{}"), "tokenizer .* does not load"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{% if %}"), "chat template is broken"),
        (
            lambda folder: edit_config(folder, intermediate_size=128),
            r"has shape \[96, 64\], but config.json implies",
        ),
        (lambda folder: edit_config(folder, num_hidden_layers=3), "lacks the tensor model.layers.2"),
        (lambda folder: edit_config(folder, model_type="homemade"), "never runs code"),
        (lambda folder: edit_config(folder, hidden_size="wide"), "rejects config.json"),
    ],
)
def test_a_faulty_checkpoint_is_refused_with_its_cause(checkpoint, copy_of, damage, message):
    damage(folder := copy_of(checkpoint("llama")))
    with pytest.raises(InfcError, match=message):
        read_source(folder)


def write_to_one_token(x):
    x = x + 1
    x[:, :1].mul_(2)
    return x


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (lambda x: x.cumsum(1), "aten.cumsum in LlamaMLP has no kernel"),
        (lambda x: x - x.mean(1, keepdim=True), "aten.mean in LlamaMLP mixes tokens"),
        (lambda x: torch.cat([x[:, :1], x[:, :-1]], 1), "aten.slice in LlamaMLP mixes tokens"),
        (lambda x: x.reshape(1, 64, -1).transpose(1, 2), "merges the token axis"),
        (
            lambda x: x * torch.arange(x.shape[1], device=x.device).flip(0)[:, None],
            "aten.flip .* mixes tokens",
        ),
        (lambda x: x * torch.linspace(0, 1, x.shape[1])[:, None], "aten.linspace in LlamaMLP has no kernel"),
        (lambda x: x * (torch.arange(64.0) / x.shape[1]), "depends on how many tokens"),
        (lambda x: x.roll(1, 1), "aten.roll in LlamaMLP mixes tokens"),
        (lambda x: (x @ x.mT).softmax(-1) @ x, "no causal mask"),
        (
            lambda x: torch.stack([x[0, token] for token in range(x.shape[1])])[None],
            "aten.select .* mixes tokens",
        ),
        (lambda x: x / x.shape[1], "depends on how many tokens"),
        (lambda x: x if x.sum() > 0 else -x, "without real data"),
        (lambda x: x * (torch.arange(x.shape[1]) * 2654435761 % 7)[:, None], "fp32 does not hold"),
        (lambda x: x.long() // 3, "rounds a quotient"),
        (write_to_one_token, "aten.slice in LlamaMLP mixes tokens"),
    ],
)
def test_an_op_that_would_be_wrong_on_ragged_batches_is_named(checkpoint, monkeypatch, forward, message):
    folder = checkpoint("llama3")
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: forward(x))
    with pytest.raises(InfcError, match=f"Unsupported op in LlamaForCausalLM: .*{message}"):
        read_source(folder)


@pytest.mark.slow
def test_tracing_deepseek_v3_takes_no_memory_for_its_weights(tmp_path):
    """One layer's experts are 45 GB of floats."""
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v3", "num_hidden_layers": 4}))
    script = (
        "import resource, sys, support; resource.setrlimit(resource.RLIMIT_DATA, (3 << 30,) * 2); "
        "print(support.read_source(sys.argv[1], with_weights=False).architecture)"
    )
    paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", script, tmp_path], env=os.environ | paths, capture_output=True, text=True
    )
    assert done.stdout == "deepseek_v3\n", done.stderr


def test_generation_stops_at_the_token_that_the_template_ends_turns_with(checkpoint):
    assert read_source(checkpoint("llama")).text.stop_tokens == (support.END_OF_TEXT, support.END_OF_TURN)


def test_a_template_saved_on_windows_reads_like_a_clean_one(checkpoint, tmp_path):
    (file := tmp_path / "chat.jinja").write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n>")
    assert (
        read_source(checkpoint("llama"), chat_template=file).text.chat_templates["default"]
        == "{{ messages[0].content }}\n>"
    )


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"max_context": 161}, "beyond the model's 160 positions.*--rope-scaling"),
        ("llama", {"rope_scaling": {"factor": 2}}, 'needs a "rope_type"'),
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "rejects --rope-scaling"),
        ("gpt2", {"rope_scaling": {"rope_type": "yarn", "factor": 2}}, "no rotary embedding"),
    ],
)
def test_an_override_that_cannot_work_is_refused(checkpoint, family, options, message):
    with pytest.raises(InfcError, match=message):
        read_source(checkpoint(family), **options)
