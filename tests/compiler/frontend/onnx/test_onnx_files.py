"""Finding an ONNX model's files, and refusing damaged ones."""

import json
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import support
from infc.build_cache.store import BuildCache
from infc.compiler.frontend.huggingface.frontend import HuggingFaceFrontend
from infc.compiler.frontend.onnx.files import MalformedProtobuf, StrippedModel
from infc.compiler.frontend.onnx.graph import load_graph
from infc.compiler.frontend.onnx.ops.initializers import read
from infc.compiler.frontend.registry import open_model
from infc.errors import InfcError
from infc.files.safetensors import write_tensors
from onnx_support import Decoder, Net, runtime_logits, traced_logits

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"
[TOKENS] = support.sequences(9)


def opened(model):
    return open_model(str(model), True, BuildCache())


@pytest.fixture
def model(tmp_path):
    return Decoder().save(tmp_path / "tiny/model.onnx", external="model.data")


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("onnx")


def relocate(model, location):
    proto = onnx.load(model, load_external_data=False)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == "location":
                entry.value = location
    model.write_bytes(proto.SerializeToString())


@given(
    st.lists(
        arrays(
            st.sampled_from(["f2", "f4", "f8", "u1", "i8", "?"]),
            array_shapes(min_dims=0, min_side=0, max_side=3),
        ),
        max_size=3,
    ),
    st.booleans(),
    st.booleans(),
)
def test_any_tensors_are_found_where_they_lie(scratch, tensors, raw, as_nodes):
    net = Net()
    for index, array in enumerate(tensors):
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = onnx.helper.make_tensor(
            f"t{index}", kind, array.shape, array.tobytes() if raw else array.ravel(), raw
        )
        if as_nodes:
            net.nodes.append(onnx.helper.make_node("Constant", [], [tensor.name], "n" * 300, value=tensor))
        else:
            net.tensors.append(tensor)
    (scratch / "any.onnx").write_bytes(net.model({}, {"y": "t0"}).SerializeToString())
    found = load_graph(scratch / "any.onnx").tensors
    for array, tensor in zip(tensors, found.values(), strict=True):
        assert not (raw and array.size and isinstance(tensor, np.ndarray))
        np.testing.assert_array_equal(tensor if isinstance(tensor, np.ndarray) else read(tensor), array)


@given(st.binary(max_size=60))
def test_any_bytes_are_a_model_or_are_malformed(data):
    with suppress(MalformedProtobuf):
        assert StrippedModel(b"\x42\x00\x3a" + bytes([len(data)]) + data, "file").model.startswith(
            b"\x42\x00\x3a"
        )


@pytest.fixture(scope="module")
def whole(scratch):
    return Decoder("spelled_out").save(scratch / "model.onnx", external="model.data").read_bytes()


@given(data=st.data())
def test_a_file_cut_anywhere_is_refused(scratch, whole, data):
    # The last field is the opset of a domain that this graph does not use.
    (scratch / "cut.onnx").write_bytes(whole[: data.draw(st.integers(0, len(whole) - 21))])
    with pytest.raises(InfcError, match=r"cut\.onnx is truncated"):
        opened(scratch / "cut.onnx")


@given(data=st.data())
def test_a_changed_byte_gives_a_model_or_a_refusal(scratch, whole, data):
    changed = bytearray(whole)
    changed[data.draw(st.integers(0, len(whole) - 1))] = data.draw(st.integers(0, 255))
    (scratch / "changed.onnx").write_bytes(changed)
    try:
        assert support.read_source(scratch / "changed.onnx").weight_sources
    except InfcError as error:
        assert str(scratch) in str(error)


@pytest.mark.parametrize(
    ("file", "change", "phrase"),
    [
        ("model.onnx", lambda data: POINTER, "model.onnx is a Git LFS pointer"),
        ("model.data", lambda data: POINTER, "model.data is a Git LFS pointer"),
        ("model.data", lambda data: data[:-1], "model.data is truncated"),
        ("model.onnx", lambda data: b"<!DOCTYPE html>", "model.onnx is not an ONNX file"),
    ],
)
def test_a_damaged_file_is_named(model, file, change, phrase):
    path = model.parent / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InfcError, match=phrase):
        opened(model)


def test_external_data_outside_the_folder_is_refused(model, tmp_path):
    outside = (model.parent / "model.data").rename(tmp_path / "model.data")
    with pytest.raises(InfcError, match=r"model\.data, which is not beside it"):
        opened(model)
    (model.parent / "model.data").symlink_to(outside)
    with pytest.raises(InfcError, match="outside the model's folder"):
        opened(model)
    for location in "../model.data", str(outside), "inner/../../model.data", "..\\model.data":
        relocate(model, location)
        with pytest.raises(InfcError, match="outside the model's folder"):
            opened(model)


def test_the_command_refuses_before_it_imports_anything_large(model):
    (model.parent / "model.data").unlink()
    command = [sys.executable, "-X", "importtime", "-m", "infc", "compile", model, "--target", "cpu"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=support.ROOT, timeout=600)
    support.assert_refused(done, "model.data, which is not beside it")
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "numpy" in imported and not imported & {"onnx", "torch", "transformers"}


def test_a_folder_gives_its_one_decoder_unless_it_is_a_checkpoint(model):
    folder = model.parent
    assert (opened(folder).name, opened(folder).main) == ("tiny", "model.onnx")
    model = model.rename(folder / "int4.onnx")
    assert (opened(folder).name, set(opened(folder).weight_files)) == ("int4", {"int4.onnx", "model.data"})
    shutil.copy(model, folder / "fp16.onnx")
    with pytest.raises(InfcError, match=r"several ONNX files: fp16\.onnx, int4\.onnx"):
        opened(folder)
    (folder / "config.json").write_text("{}")
    write_tensors(folder / "model.safetensors", {}, [])
    assert isinstance(opened(folder).frontend, HuggingFaceFrontend)
    with pytest.raises(InfcError, match="There is no file"):
        opened(folder / "other.onnx")


def test_the_text_files_may_lie_in_the_parent_folder(tmp_path, checkpoint):
    model = Decoder().save(tmp_path / "tiny/onnx/model.onnx")
    assert support.read_source(model).text.tokenizer is None
    shutil.copytree(checkpoint("llama"), tmp_path / "tiny", dirs_exist_ok=True)
    source, original = support.read_source(model), support.read_source(checkpoint("llama"))
    assert (source.text, source.architecture) == (original.text, "llama")
    assert "../tokenizer.json" in opened(model).small_files


def test_genai_config_gives_the_context_and_the_stop_tokens(model):
    config = model.parent / "genai_config.json"
    config.write_text(json.dumps({"model": {"type": "phi3", "context_length": 90, "eos_token_id": [5, 7]}}))
    source = support.read_source(model)
    assert (source.architecture, source.max_context, source.text.stop_tokens) == ("phi3", 90, (5, 7))
    config.write_text(json.dumps({"model": {"context_length": "long"}}))
    with pytest.raises(InfcError, match=r"genai_config\.json is damaged: model\.context_length"):
        support.read_source(model)


def test_a_file_on_the_hub_is_read_through_the_caches_links(model, hub):
    commit = hub.commit(
        "someone/tiny", {f"onnx/{path.name}": path.read_bytes() for path in model.parent.iterdir()}, "v1"
    )
    found = opened("someone/tiny@v1:onnx/model.onnx")
    assert (found.name, found.folder.hub, found.folder.revision, found.folder.subfolder) == (
        "tiny",
        "someone/tiny",
        commit,
        "onnx",
    )
    logits = traced_logits(found.folder.path, support.read_source(found.folder.path.parent), TOKENS)
    np.testing.assert_allclose(logits, runtime_logits(model, TOKENS), atol=1e-4)
