"""Makes format4.tar.xz: artifacts, disk caches, tuning records and answers, all by infc at commit aa50748.

    git worktree add /tmp/release aa50748
    PYTHONPATH=/tmp/release:/tmp/release/tests python tests/released/make_format4.py

Only the linked artifact's model is kept. Pages of cards were written by that commit's simulated driver.
"""

import json
import lzma
import os
import tarfile
import tempfile
from pathlib import Path

import adapter_support
import infc
import support
from infc.artifact.schema.manifest import FORMAT_VERSION
from infc.simulator.driver import SimulatedDriver

PROMPT = [token.item() for token in support.sequences(50)[0]]
COMMON = {"prompt": PROMPT, "max_tokens": 20, "ignore_eos": True, "logprobs": True}
REQUESTS = [COMMON | {"temperature": 0}, COMMON | {"temperature": 0.9, "top_k": 40, "top_p": 0.9, "seed": 7}]


def save(model, folder):
    model.half().save_pretrained(folder)
    support.save_tokenizer(folder)
    return folder


def compile_all(out, sources):
    llama = support.random_model("llama", support.GROUPED | {"num_hidden_layers": 3})
    adapter_support.save_adapter(llama, sources / "wide", **adapter_support.WIDE)
    dense = save(llama, sources / "llama")
    small = support.GROUPED | {"num_hidden_layers": 1, "tie_word_embeddings": True}
    linked = save(support.random_model("llama", small), out / "linked-model")
    windowed = save(support.random_model(*support.LONG_WINDOWED), sources / "windowed")
    support.save_with_draft_head(support.random_model(*support.LONG_HYBRID), hybrid := sources / "hybrid")
    support.save_tokenizer(hybrid)
    builds = {
        "plain": (dense, "cpu,cpu", {"quant": "q8_0", "kv": "fp8", "force_kv": True, "split": [1, 2]}),
        "linked": (linked, "cpu", {"quant": "q4_0", "weights": "link"}),
        "draft": (windowed, "cpu", {"quant": "q4_0", "draft": windowed}),
        "builtin": (hybrid, "cpu,cpu", {"quant": "q4_0", "draft": "builtin", "split": [1, 2]}),
        "adapter": (dense, "cpu", {"quant": "q8_0", "lora": {"wide": sources / "wide"}}),
        "h100": (linked, "h100", {"candidates": 1}),
        "rtx4090": (linked, "rtx4090:20GB", {"candidates": 1}),
    }
    for name, (model, target, options) in builds.items():
        infc.compile(model, target, out / name, **options)
    done = support.infc_command("tune", out / "plain", "-o", out / "tuning.jsonl", "--candidates", 2)
    assert done.returncode == 0, done.stderr
    infc.compile(dense, "cpu,cpu", out / "tuned", **builds["plain"][2], tuning=out / "tuning.jsonl")
    return list(builds)


def answer(artifact, requests, **options):
    with infc.Engine(artifact, kv_memory="8MB", **options) as engine:
        completions = [engine.generate(**fields) for fields in requests]
    return [
        {"request": fields, "tokens": each.token_ids, "logprobs": [one.logprob for one in each.logprobs]}
        for fields, each in zip(requests, completions, strict=True)
    ]


def main(out, sources):
    assert FORMAT_VERSION == 4, "Put the release on PYTHONPATH."
    os.environ["INFC_CACHE"], answers = str(sources / "cache"), {}
    for name in compile_all(out, sources):
        requests = REQUESTS + [fields | {"model": "wide"} for fields in REQUESTS] * (name == "adapter")
        links = {"weights_from": out / "linked-model"} if name == "linked" else {}
        answers[name] = answer(out / name, requests, device="cpu", disk_cache=out / f"{name}-pages", **links)
    answer(out / "plain", REQUESTS, disk_cache=out / "encrypted-pages", disk_cache_key="passphrase")
    for name in "h100", "rtx4090":
        on_card = {"driver": SimulatedDriver.for_artifacts, "max_batch": 2, "speculate": "off"}
        answer(out / name, [REQUESTS[0] | {"max_tokens": 1}], disk_cache=out / f"{name}-pages", **on_card)
    (out / "answers.json").write_text(json.dumps(answers))
    archive = Path(__file__).with_name("format4.tar.xz")
    with tarfile.open(archive, "w:xz", preset=9 | lzma.PRESET_EXTREME) as tar:
        for path in sorted(out.iterdir()):
            tar.add(path, path.name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as out, tempfile.TemporaryDirectory() as sources:
        main(Path(out), Path(sources))
