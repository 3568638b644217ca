"""Models on the hub, through the real client and a hub on loopback."""

from pathlib import Path

import huggingface_hub
import pytest

import infc
import support
from adapter_support import write_adapter
from infc.artifact.schema.sources import CheckpointRef
from infc.build_cache.store import BuildCache
from infc.cli.build_options import is_model
from infc.compiler.build import Build
from infc.compiler.frontend.huggingface.safetensors_files import list_tensors
from infc.compiler.frontend.registry import local_copy, open_model
from infc.errors import InfcError
from infc.hub.names import HubName, parse_hub_name
from infc.utils.progress import silent
from infc.weights.weight_packer import find_checkpoint_file
from mock_hub import files_of

NAME, PAGE = "ann/tiny", "https://huggingface.co/ann/tiny"
WEIGHTS = "model.safetensors"


@pytest.fixture
def files(hub, checkpoint):
    hub.commit(NAME, files := files_of(checkpoint("llama")) | {"README.md": b"one"})
    return files


def opened(model=NAME):
    return open_model(str(model), True, BuildCache())


def contents(checkpoint):
    """Its part of the build's key."""
    return checkpoint.small_files, checkpoint.weight_files


def weights_of(checkpoint):
    """As a build gets them."""
    link = CheckpointRef(
        hub=checkpoint.folder.hub,
        revision=checkpoint.folder.revision,
        files=checkpoint.weight_files,
        sources={},
    )
    return find_checkpoint_file(link, WEIGHTS, [], BuildCache(), silent).read_bytes()


@pytest.mark.parametrize(
    ("address", "parts"),
    [
        (PAGE, ()),
        (f"{PAGE}/?library=transformers#usage", ()),
        (f"{PAGE}.git", ()),
        (str(Path(PAGE)), ()),
        ("www.huggingface.co/ann/tiny", ()),
        ("hf://ann/tiny@v1", ("v1",)),
        (f"{PAGE}/tree/main", ()),
        (f"{PAGE}/commit/abc", ("abc",)),
        (f"{PAGE}/tree/refs%2Fpr%2F4", ("refs/pr/4",)),
        (f"{PAGE}/tree/refs/pr/4/step%201", ("refs/pr/4", "step 1")),
        (f"{PAGE}/blob/v1/README.md", ("v1",)),
        (f"{PAGE}/resolve/main/Q8/a%2Bb.gguf?download=true", ("main", "Q8", "a+b.gguf")),
        (f"{PAGE}?show_file_info=a.gguf", ("main", "", "a.gguf")),
        (f"{PAGE}/blob/main/onnx/model.onnx", ("main", "onnx", "model.onnx")),
        ("hf.co/ann/tiny:Q4_K_M", ("main", "", "Q4_K_M")),
        ("https://hf.co/ann/tiny:Q4_K_M@v1", ("v1", "", "Q4_K_M")),
        ("hf.co/ann/tiny:latest", ()),
        ("ann/tiny@v1:inner/", ("v1", "inner")),
    ],
)
def test_a_web_address_names_a_repository_and_a_place_in_it(address, parts):
    assert parse_hub_name(address) == HubName(NAME, *parts) and is_model(address)


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("https://huggingface.co/datasets/ann/tiny", "among the hub's datasets"),
        (f"{PAGE}/discussions/4", "does not name a model"),
        (f"{PAGE}/tree/main/../../x", "does not name a model"),
        ("https://huggingface.co.example/ann/tiny", "not an address on the Hugging Face hub"),
    ],
)
def test_other_addresses_are_refused(address, message):
    with pytest.raises(InfcError, match=message):
        parse_hub_name(address)


def test_an_address_opens_the_same_model_as_the_bare_name(hub, files, checkpoint):
    for address in (
        PAGE,
        "hf.co/ann/tiny",
        f"{PAGE}/tree/main",
        f"{PAGE}/resolve/main/{WEIGHTS}?download=true",
    ):
        assert opened(address) == opened()
    hub.commit(NAME, {f"step-9/{name}": data for name, data in files.items()}, "runs")
    assert contents(opened(f"{PAGE}/tree/runs/step-9")) == contents(opened(checkpoint("llama")))
    with pytest.raises(InfcError, match=r"no config\.json\. Did you mean ann/tiny.*:step-9/"):
        opened(f"{NAME}@runs")


@pytest.mark.parametrize("is_declared", [False, True])
def test_after_a_readme_changes_the_model_still_opens_offline_here_and_in_other_programs(
    hub, files, monkeypatch, is_declared
):
    hub.commit(NAME, files := files | {"pytorch_model.bin": b"for another program"})
    huggingface_hub.snapshot_download(NAME)
    first = opened()
    hub.commit(NAME, files | {"README.md": b"two"})
    second = opened()
    assert second.folder.revision != first.folder.revision and contents(second) == contents(first)
    hub.go_down()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", is_declared)
    assert opened() == second and weights_of(second) == files[WEIGHTS]
    assert files_of(Path(huggingface_hub.snapshot_download(NAME))) == files
    assert not hub.pauses and not huggingface_hub.scan_cache_dir(hub.cache).warnings


@pytest.mark.parametrize("is_renamed", [False, True])
def test_offline_the_latest_commit_whose_weights_are_here_is_used(hub, files, caplog, is_renamed):
    weights_of(first := opened())
    later = files | {WEIGHTS: files[WEIGHTS][:-4] + b"new!"}
    if is_renamed:
        later["1.safetensors"] = later.pop(WEIGHTS)
        later[f"{WEIGHTS}.index.json"] = b'{"weight_map": {"a": "1.safetensors"}}'
    hub.commit(NAME, later)
    assert opened().weight_files != first.weight_files
    hub.go_down()
    assert opened() == first and f"cached commit {first.folder.revision[:12]}" in caplog.text
    assert Path(huggingface_hub.hf_hub_download(NAME, WEIGHTS)).read_bytes() == files[WEIGHTS]


def test_other_programs_follow_the_branch_once_its_new_files_are_all_here(hub, files):
    local_copy(NAME, with_weights=True)
    hub.commit(NAME, files | {WEIGHTS: (new := files[WEIGHTS][:-4] + b"new!")})
    weights_of(opened())
    opened()
    assert Path(huggingface_hub.hf_hub_download(NAME, WEIGHTS, local_files_only=True)).read_bytes() == new


def test_a_model_that_another_program_fetched_opens_offline(hub, files, checkpoint):
    huggingface_hub.snapshot_download(NAME)
    hub.go_down()
    assert contents(opened()) == contents(opened(checkpoint("llama")))


def test_a_build_is_found_offline_though_it_never_needed_the_hubs_weights(hub, files, checkpoint):
    opened()
    hub.commit(NAME, files | {"README.md": b"two"})
    opened()
    hub.go_down()
    offline = opened()
    assert contents(offline) == contents(opened(checkpoint("llama")))
    with pytest.raises(InfcError, match="Check the network"):
        weights_of(offline)


def test_a_cached_copy_that_lacks_a_file_is_not_taken_for_whole(hub, files):
    (local_copy(NAME, with_weights=True) / "chat_template.jinja").unlink()
    hub.go_down()
    with pytest.raises(InfcError, match=r"Check the network.*chat_template\.jinja has not been downloaded"):
        opened()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refusal", "least_pause"),
    [
        ((429, {"Retry-After": "7"}), 7),
        ((429, {"RateLimit": '"api";r=0;t=55'}), 55),
        ((503, {}), 1),
        ((None, {}), 1),
    ],
)
def test_any_one_request_may_be_refused_or_dropped(hub, files, tmp_path, monkeypatch, refusal, least_pause):
    def compile_reads():
        found = opened()
        return contents(found), list(list_tensors(found.folder, found.main)), weights_of(found)

    hub.commit(NAME, {name: files[name] for name in ("config.json", WEIGHTS)})
    expected, count = compile_reads(), len(hub.requests)
    assert {path.split("/")[1] for _, path in hub.requests} == {"api", "ann"}
    for number in range(1, count + 1):
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / str(number)))
        hub.requests[:], hub.pauses[:] = [], []
        hub.intercept = lambda *request, number=number: refusal if len(hub.requests) == number else None
        assert compile_reads() == expected
        # Of its own accord, the client repeats a file's first request at once.
        assert sum(hub.pauses) >= least_pause or hub.requests[number - 1][0] == "HEAD"


def test_a_long_rate_limit_is_waited_for_only_if_the_cache_cannot_serve(hub, files):
    first = opened()
    hub.intercept = lambda *request: None if hub.pauses else (429, {"Retry-After": "200"})
    assert opened() == first and hub.pauses == [200]
    weights_of(first)
    hub.pauses.clear()
    assert opened() == first and not hub.pauses


@pytest.mark.parametrize(
    ("model", "refusal", "message"),
    [
        (
            NAME,
            (403, {"X-Error-Code": "GatedRepo"}),
            r"gated, and your account .* Accept its licence at .*/ann/tiny",
        ),
        (NAME, (401, {"X-Error-Code": "GatedRepo"}), "gated, and no valid token"),
        (f"{NAME}@mian", None, "no branch, tag or commit named mian"),
        (f"{NAME}@mian:Q4_0", None, "no branch, tag or commit named mian"),
        ("ann/tniy", None, "no such model, or it is private"),
        (
            NAME,
            (401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
            "does not accept your token",
        ),
        (NAME, (429, {"Retry-After": "3600"}), r"rate limit\. Try again in 3600 seconds"),
        (NAME, (503, {}), r"503\. It is out of service"),
    ],
)
def test_a_refusal_is_explained_by_its_own_cause(hub, files, model, refusal, message):
    hub.intercept = lambda *request: refusal
    with pytest.raises(InfcError, match=message) as caught:
        opened(model)
    assert ("gated" in str(caught.value)) == ("gated" in message) and sum(hub.pauses) < 60


def test_a_cache_that_cannot_be_written_is_not_blamed_on_the_network(hub, files):
    hub.cache.touch()
    with pytest.raises(InfcError, match=r"cannot be written \(Not a directory\)"):
        opened()


def test_the_key_does_not_depend_on_who_fetched_what(hub, files, llama, tmp_path):
    llama.save_pretrained(tmp_path / "stale", max_shard_size="150KB")
    tools = {"additional_chat_templates/tool_use.jinja": support.CHAT_TEMPLATE.encode(), "tekken.json": b"{}"}
    hub.commit(NAME, files_of(tmp_path / "stale") | files | tools)
    alone = opened()
    assert tools.keys() <= alone.small_files.keys() and list(alone.weight_files) == [WEIGHTS]
    assert (alone.folder.path / "additional_chat_templates/tool_use.jinja").is_file()
    huggingface_hub.snapshot_download(NAME)
    assert opened() == alone


def test_a_branch_that_moves_in_mid_compile_gives_one_commits_files(hub, files, checkpoint):
    def move(method, path, headers):
        if len(hub.requests) == 2:
            hub.commit(NAME, dict.fromkeys(files, b"of another model"))

    hub.intercept = move
    assert contents(found := opened()) == contents(opened(checkpoint("llama")))
    assert weights_of(found) == files[WEIGHTS]


def test_an_adapter_is_fetched_by_its_address_and_then_works_offline(hub, checkpoint, tmp_path):
    folder = write_adapter(tmp_path / "adapter")
    hub.commit("ann/sql", {f"last/{name}": data for name, data in files_of(folder).items()}, "v2")

    def key_part(place):
        return Build(checkpoint("llama"), "cpu", lora=[f"sql={place}"]).inputs.adapters[0].files

    assert key_part("https://huggingface.co/ann/sql/tree/v2/last?a=b") == key_part(folder)
    with pytest.raises(InfcError, match=r"is an adapter.*--lora NAME=ann/sql@v2:last/"):
        opened("ann/sql@v2:last/")
    hub.go_down()
    assert key_part("ann/sql@v2:last/") == key_part(folder)


def test_a_repository_of_onnx_files_lists_them(hub):
    hub.commit(NAME, {"config.json": b"{}", "onnx/model_q4.onnx": b""})
    with pytest.raises(InfcError, match=r"Name the decoder: ann/tiny:onnx/model_q4\.onnx"):
        opened()


@pytest.mark.slow
def test_a_model_that_was_compiled_by_name_runs_offline_after_its_readme_changed(hub, files, tmp_path):
    import transformers

    def answer():
        with (
            Build(PAGE, "cpu", cache_dir=tmp_path / "cache").in_cache() as folder,
            infc.Engine(folder) as engine,
        ):
            return list(engine.generate([5, 6, 7], max_tokens=4).token_ids)

    with support.one_c_library():
        first = answer()
    hub.commit(NAME, files | {"README.md": b"two"})
    assert answer() == first
    hub.go_down()
    assert answer() == first
    theirs = transformers.AutoModelForCausalLM.from_pretrained(NAME, local_files_only=True)
    assert support.reference_logits(theirs, [5, 6, 7, *first[:-1]])[2:].argmax(-1).tolist() == first
