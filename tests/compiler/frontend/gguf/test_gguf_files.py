"""Finding GGUF files and reading their headers, with no model traced."""

import hashlib
import struct
import time
from contextlib import suppress

import gguf
import huggingface_hub
import numpy as np
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from gguf_writer import Type, plain_llama, write
from infc import InfcError
from infc.artifact.schema.sources import CheckpointRef
from infc.build_cache.store import BuildCache
from infc.cli import infc as cli
from infc.compiler.frontend.gguf.config import read_gguf_config
from infc.compiler.frontend.gguf.model import GgufFile, parse_header
from infc.compiler.frontend.gguf.vocabulary import read_vocabulary
from infc.compiler.frontend.registry import open_model
from infc.utils.progress import silent
from infc.weights.weight_packer import find_checkpoint_file

METADATA, TENSORS = plain_llama()
COMMIT = "c0" * 20


def in_memory(data):
    return GgufFile("a.gguf", "a.gguf", len(data), lambda offset, count: data[offset : offset + count])


def opened(model, with_weights=True):
    return open_model(str(model), with_weights, BuildCache())


def shards(folder, name="model"):
    folder.mkdir(exist_ok=True)
    write(folder / f"{name}.gguf", METADATA, TENSORS, split_max_tensors=7)
    return sorted(folder.glob(f"{name}-*-of-00003.gguf"))


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "model.gguf", METADATA, TENSORS).read_bytes()


SCALARS = [
    st.integers(0, 2**31 - 1),
    st.floats(width=32, allow_nan=False),
    st.booleans(),
    st.text(min_size=1),
]
VALUES = st.one_of(
    *SCALARS, *(st.lists(each, min_size=1, max_size=4) for each in SCALARS), st.just([[1, 2], [3]])
)
SHAPES = st.lists(st.integers(1, 3), min_size=1, max_size=4)


@settings(max_examples=30)
@given(
    st.dictionaries(st.text("ab.é", min_size=1), VALUES, max_size=4),
    st.lists(
        st.tuples(st.sampled_from([Type.F32, Type.BF16, Type.Q4_K, Type.MXFP4, Type.IQ1_S]), SHAPES),
        max_size=3,
    ),
    st.sampled_from([8, 32, 256]),
)
def test_whatever_the_gguf_package_writes_is_read_back(tmp_path_factory, metadata, layouts, alignment):
    tensors = {
        f"tensor.{index}": (
            np.full((*shape[:-1], shape[-1] * gguf.GGML_QUANT_SIZES[kind][1]), index + 1, "u1"),
            kind,
        )
        for index, (kind, shape) in enumerate(layouts)
    }
    metadata |= {"general.architecture": "any", "general.alignment": alignment}
    data = write(tmp_path_factory.getbasetemp() / "written.gguf", metadata, tensors).read_bytes()
    header = parse_header(in_memory(data))
    assert header.metadata == metadata
    for found, (name, (array, kind)) in zip(header.tensors.values(), tensors.items(), strict=True):
        assert (found.name, found.kind, found.shape) == (
            name,
            kind.name,
            gguf.quant_shape_from_byte_shape(array.shape, kind),
        )
        assert data[found.offset :][: found.bytes] == array.tobytes()


@given(st.data())
def test_a_file_cut_anywhere_is_truncated(whole, data):
    length = data.draw(st.integers(0, 8000) | st.integers(0, len(whole) - 1))
    with pytest.raises(InfcError, match=r"a\.gguf is truncated"):
        parse_header(in_memory(whole[:length]))


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_header_is_refused_or_stays_inside_the_file(whole, data):
    damaged, end = bytearray(whole), whole.index(b"blk.1.ffn_up.weight") + 60
    for _ in range(data.draw(st.integers(1, 3))):
        at = data.draw(st.integers(0, 600) | st.integers(end - 1400, end))
        patch = data.draw(st.binary(min_size=1, max_size=8))
        damaged[at : at + len(patch)] = patch
    with suppress(InfcError):
        header = parse_header(in_memory(bytes(damaged)))
        assert all(
            len(header.raw) <= each.offset <= len(whole) - each.bytes for each in header.tensors.values()
        )
        read_gguf_config(header)
        read_vocabulary(header)


def patched(data, marker, skip, code, value):
    at = data.index(marker) + len(marker) + skip
    return data[:at] + struct.pack(code, value) + data[at + struct.calcsize(code) :]


def retyped(data):
    for name in b"blk.0.attn_q.weight", b"blk.1.ffn_up.weight":
        data = patched(data, name, 20, "<I", 139)
    return data


DAMAGE = {
    "is truncated: it has": lambda data: data[:-1000],
    "is a Git LFS pointer": lambda data: (
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
    ),
    "is a web page": lambda data: b"<!doctype html>",
    "is not a GGUF file": lambda data: data[1:],
    "is big-endian": lambda data: patched(data, b"GGUF", 0, ">I", 3),
    "is GGUF version 1": lambda data: patched(data, b"GGUF", 0, "<I", 1),
    "counts 1,099,511,627,776 tensors": lambda data: patched(data, b"GGUF", 4, "<Q", 2**40),
    "counts 1,000,000 metadata entries": lambda data: patched(data, b"GGUF", 12, "<Q", 10**6),
    "counts 4,294,967,296 items in 'tokenizer.ggml.tokens'": lambda data: patched(
        data, b"ggml.tokens", 8, "<Q", 2**32
    ),
    "header runs past the end": lambda data: patched(data, b"GGUF", 20, "<Q", 2**63),
    "unknown type: type 139 (blk.0.attn_q.weight, blk.1.ffn_up.weight)": retyped,
    "overlap": lambda data: patched(data, b"output_norm.weight", 16, "<Q", 0),
}


def assert_refused_at_once(command, model, *phrases):
    began = time.process_time()
    done = CliRunner().invoke(
        cli, [command, str(model), "--target", "cpu", *["-p", "a"] * (command == "run")]
    )
    assert done.exit_code == 2 and all(phrase in done.stderr for phrase in phrases), done.output
    assert time.process_time() - began < 1


@pytest.fixture
def unhashed(monkeypatch):
    import infc.compiler.build  # noqa: F401

    monkeypatch.setattr(
        BuildCache, "describe", lambda *arguments, **options: pytest.fail("a file was hashed")
    )


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_file_exits_2_with_its_name_and_the_cause(whole, tmp_path, unhashed, cause):
    (path := tmp_path / "model.gguf").write_bytes(DAMAGE[cause](whole))
    assert_refused_at_once("compile", path, str(path), cause)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"general.architecture": "mamba"}, "has the architecture 'mamba'"),
        ({"llama.expert_count": 8}, "chooses 0 of its 8 experts"),
        ({"general.type": "adapter"}, "is a LoRA adapter"),
        ({"llama.block_count": 10**6}, "declares 1000000 layers, and has tensors for 2"),
        ({"llama.attention.head_count": None}, "attention.head_count: Field required"),
        ({"llama.attention.head_count_kv": [2, 1]}, "layers of different sizes"),
        ({"llama.rope.dimension_count": 8}, "rotates 8 of each head's 16"),
        ({"llama.rope.scaling.type": "novel"}, "rope.scaling.type"),
        ({"tokenizer.ggml.pre": "novel"}, "unknown pre-tokenizer"),
    ],
)
def test_what_infc_cannot_compile_is_named(tmp_path, unhashed, changes, cause):
    assert_refused_at_once(
        "run", write(tmp_path / "model.gguf", METADATA | changes, TENSORS), "model.gguf", cause
    )


def test_a_shard_that_is_missing_misplaced_or_renamed_is_named(tmp_path, unhashed):
    first, second, third = shards(tmp_path)
    third.replace(second)
    assert_refused_at_once("compile", first, f"{second} is not shard 2")
    assert_refused_at_once("compile", second, "is shard 3 of 3", "must end in -00003-of-00003.gguf")
    second.unlink()
    assert_refused_at_once("run", tmp_path, f"The shard {second.name} is missing")
    assert_refused_at_once("run", second, f"There is no file {second}")


def test_any_shard_or_the_folder_opens_the_same_model(tmp_path):
    paths = shards(tmp_path)
    (tmp_path / "mmproj-model-f16.gguf").touch()
    (tmp_path / "config.json").write_text("{}")
    assert opened(paths[0]) == opened(paths[2]) == opened(tmp_path) == opened(f"{tmp_path}:MODEL")
    assert (opened(tmp_path).name, list(opened(tmp_path).weight_files)) == (
        "model",
        [path.name for path in paths],
    )


def test_a_file_is_known_by_its_content_and_its_header_is_in_the_key_of_random_weights(tmp_path):
    paths = (
        write(tmp_path / f"sha256-{index}", METADATA | {"llama.context_length": context}, TENSORS)
        for index, context in enumerate([100, 100, 101])
    )
    one, same, other = (opened(path, with_weights=False) for path in paths)
    assert one.small_files == same.small_files != other.small_files and not one.weight_files


def test_weights_from_takes_one_shard_or_a_renamed_file(whole, tmp_path):
    def find(checkpoint, name, place):
        link = CheckpointRef(hub=None, revision=None, files=checkpoint.weight_files, sources={})
        return find_checkpoint_file(link, name, [place], BuildCache(), silent)

    paths = shards(tmp_path / "split")
    split = opened(paths[0])
    assert [find(split, path.name, paths[1]) for path in paths] == paths
    paths[2].unlink()
    with pytest.raises(InfcError, match=f"There is no {paths[2].name}"):
        find(split, paths[2].name, paths[0])
    (path := tmp_path / "model.gguf").write_bytes(whole)
    single, renamed = opened(path), path.rename(tmp_path / "mine.gguf")
    assert find(single, path.name, renamed) == find(single, path.name, tmp_path) == renamed
    renamed.write_bytes(whole[:-1] + b"\1")
    with pytest.raises(InfcError, match=r"mine\.gguf is not the file"):
        find(single, path.name, renamed)


@pytest.fixture
def hub(hub, whole, tmp_path):
    """It has one repository, with the branches main and old."""
    names = ["Tiny-Q4_K.gguf", "Tiny-Q4_K_M.gguf", "Tiny-UD-Q4_K_M.gguf", "Tiny.f16.gguf", "Tiny-BF16.gguf"]
    files = dict.fromkeys([*names, "mmproj-F16.gguf"], whole)
    files |= {f"Q8_0/{path.name}": path.read_bytes() for path in shards(tmp_path / "shards", "Tiny-Q8_0")}
    hub.commit("some/tiny", files, "old", "0d" * 20)
    hub.commit("some/tiny", files, "main", COMMIT)
    return hub


def test_a_tag_names_one_model_of_a_repository_and_nothing_is_downloaded_yet(hub, whole, tmp_path):
    for model, name in {
        "some/tiny:q4_k_m": "Tiny-Q4_K_M",
        "some/tiny:Q4_K": "Tiny-Q4_K",
        "some/tiny:UD-Q4_K_M": "Tiny-UD-Q4_K_M",
        "hf.co/some/tiny:F16": "Tiny.f16",
        "some/tiny:tiny-bf16.gguf": "Tiny-BF16",
        "some/tiny:BF16": "Tiny-BF16",
    }.items():
        found = opened(model)
        assert (found.name, found.folder.hub, found.folder.revision) == (name, "some/tiny", COMMIT)
        assert found.weight_files[f"{name}.gguf"].sha256 == hashlib.sha256(whole).hexdigest()
    assert (
        opened("some/tiny:F16@old").folder.revision
        == opened("some/tiny@old:F16").folder.revision
        == "0d" * 20
    )
    assert not list((tmp_path / "hub").rglob("*.gguf"))
    hub.has_ranges = False
    assert opened("some/tiny:BF16") == found
    assert not list((tmp_path / "hub").rglob("*.gguf"))


@pytest.mark.parametrize("model", ["some/tiny", "some/tiny:Q2_K"])
def test_a_repository_with_no_tag_or_a_wrong_one_lists_its_choices(hub, model):
    with pytest.raises(InfcError, match=r"The choices: .*Q8_0, (Tiny-)?BF16, Q4_K, Q4_K_M, UD-Q4_K_M, f16"):
        opened(model)


def test_shards_in_a_subfolder_are_fetched_and_then_work_offline(hub, monkeypatch):
    online = opened("some/tiny:q8_0")
    link = CheckpointRef(
        hub=online.folder.hub,
        revision=online.folder.revision,
        files=online.weight_files,
        sources={},
        subfolder=online.folder.subfolder,
    )
    paths = [find_checkpoint_file(link, name, [], BuildCache(), silent) for name in link.files]
    assert [path.parent for path in paths] == [online.folder.path] * 3
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert opened("some/tiny:q8_0") == opened(f"some/tiny@{COMMIT}:Q8_0") == online
    with pytest.raises(InfcError, match=r"hub did not supply .*HF_HUB_OFFLINE"):
        opened("some/tiny:F16")
