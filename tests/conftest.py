import fcntl
import gc
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import hypothesis
import pytest

import infc
import local_cluster
import support
from infc.build_cache.store import BuildCache
from infc.compiler.backends.cuda.triton_pool import TritonPool
from infc.selftest.fixtures.model_cases import CASES

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60
)
hypothesis.settings.load_profile("seeded")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# The models are too small to share out, and idle threads spin on the other worker's core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Importing torch and the SDKs makes millions of lasting objects, which the collector would scan again and again.
gc.set_threshold(50_000)


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("confined") and not local_cluster.is_confined():
        pytest.skip("It runs in the network namespace of `make test-cluster`.")


@pytest.fixture(scope="session", autouse=True)
def shared(tmp_path_factory, pytestconfig):
    """A folder for the whole run, which parallel workers share. It also stands in for the user's cache.

    Only compiled kernels outlive the run. Their keys hold their source and their compiler.
    """
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    (builds := folder / "cache/builds-v1").mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        (builds / "kernels").symlink_to(pytestconfig.cache.mkdir("kernels"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("INFC_CACHE", str(folder / "cache"))
        yield folder


@pytest.fixture(scope="session", autouse=True)
def _lasting_triton_workers(shared):
    """All builds in this process share two Triton processes, since starting one costs as much as two kernels."""
    ask_worker = TritonPool._ask_worker
    with (
        ThreadPoolExecutor(2) as threads,
        closing(TritonPool(BuildCache())) as pool,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setattr(
            TritonPool, "_ask_worker", lambda _, request: threads.submit(ask_worker, pool, request).result()
        )
        yield


@pytest.fixture(scope="session")
def once(shared):
    """`once(name, make)` is a folder that `make` has filled, in whichever worker asked first."""

    def folder(name, make):
        with (shared / f"{name}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (shared / f"{name}.done").exists():
                make(shared / name)
                (shared / f"{name}.done").touch()
        return shared / name

    return folder


@pytest.fixture(scope="session")
def checkpoint(once):
    def save(family, folder):
        support.random_model(*support.FAMILIES[family]).save_pretrained(folder)
        if family == "llama":
            support.save_tokenizer(folder)

    return lambda family: once(f"checkpoint-{family}", lambda folder: save(family, folder))


@pytest.fixture(scope="session")
def llama():
    return support.random_model(*support.FAMILIES["llama"])


@pytest.fixture(scope="session")
def cpu_artifact(once, checkpoint):
    """The small Llama, unquantised."""
    return once("cpu", lambda folder: infc.compile(checkpoint("llama"), "cpu", folder))


@pytest.fixture(scope="session")
def merged_artifact(once, shared):
    """The small Llama with a slight update merged into two matrices, as LoRA makes. Its norms are the same."""

    def build(folder):
        model = support.random_model(*support.FAMILIES["llama"])
        for layer in model.model.layers:
            matrix = layer.self_attn.v_proj.weight.data
            matrix += 0.05 * matrix[:, :1] @ matrix[:1]
        model.save_pretrained(shared / "merged-model")
        support.save_tokenizer(shared / "merged-model")
        infc.compile(shared / "merged-model", "cpu", folder)

    return once("merged", build)


@pytest.fixture(scope="session")
def deep_checkpoint(once):
    def save(folder):
        settings = support.GROUPED | {"num_hidden_layers": 4, "max_position_embeddings": 1024}
        support.random_model("llama", settings).save_pretrained(folder)
        support.save_tokenizer(folder)

    return once("checkpoint-deep", save)


@pytest.fixture(scope="session")
def staged_artifact(once, deep_checkpoint):
    """Two CPU stages of one and three layers, with a context of 1,024. The model is its own draft."""
    options = {"split": [1, 3], "draft": deep_checkpoint}
    return once(
        "staged",
        lambda folder: support.compile_for_here(deep_checkpoint, "cpu,cpu", folder, **options),
    )


@pytest.fixture(scope="session")
def whole_artifact(once, deep_checkpoint, checkpoint):
    """The same model on one stage. Its draft is another model, with a shorter context."""
    return once(
        "whole",
        lambda folder: support.compile_for_here(deep_checkpoint, "cpu", folder, draft=checkpoint("llama")),
    )


@pytest.fixture(scope="session")
def hybrid_artifact(once, shared):
    """Qwen3.5 with experts and its draft head, on two CPU stages."""

    def build(folder):
        support.save_with_draft_head(
            support.random_model(*support.LONG_HYBRID), model := shared / "hybrid-model"
        )
        support.save_tokenizer(model)
        (model / "chat_template.jinja").write_text(support.STRIPPING_TEMPLATE)
        support.compile_for_here(model, "cpu,cpu", folder, draft="builtin", split=[1, 2])

    return once("hybrid", build)


@pytest.fixture(scope="session")
def window_artifact(once, shared):
    """gpt-oss with a window of 32, on two CPU stages."""

    def build(folder):
        support.random_model(*support.LONG_WINDOWED).save_pretrained(model := shared / "window-model")
        support.save_tokenizer(model)
        support.compile_for_here(model, "cpu,cpu", folder)

    return once("window", build)


@pytest.fixture(scope="session")
def family_artifact(once, shared):
    """`family_artifact(name)` is the census's small model of a family, on two CPU stages."""

    def build(family, folder):
        support.family_model(family).save_pretrained(model := shared / f"{family}-model")
        support.save_tokenizer(model)
        support.compile_for_here(model, "cpu,cpu", folder)

    return lambda family: once(family, lambda folder: build(family, folder))


@pytest.fixture(scope="session")
def cards_artifact(once, shared):
    """A toy for rtx3090,rtx5090, with q5_k weights and fp8 KV."""

    def build(folder):
        model = CASES[0].write_config(shared / "toy-model")
        infc.compile(model, "rtx3090,rtx5090", folder, quant="q5_k", kv="fp8", weights="random", candidates=1)

    return once("cards", build)


@pytest.fixture
def fresh_cache(shared, tmp_path):
    """A build cache that has no artifacts or weights, but shares the run's compiled kernels."""
    (tmp_path / "cache/builds-v1").mkdir(parents=True)
    (tmp_path / "cache/builds-v1/kernels").symlink_to(shared / "cache/builds-v1/kernels")
    return tmp_path / "cache"


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / folder.name)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty hub on loopback, which the real client talks to with a cache of its own."""
    from mock_hub import serving

    with serving(tmp_path / "hub", monkeypatch) as server:
        yield server
