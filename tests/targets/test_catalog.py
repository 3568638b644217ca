from dataclasses import replace

import pytest
from click.testing import CliRunner

from infc.cli import infc as cli
from infc.compiler import options
from infc.errors import InfcError
from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.discovery import describe_card
from infc.runtime.devices.cuda.platform import CudaPlatform
from infc.simulator.driver import simulated_card
from infc.targets.catalog import cards, find_card, parse_targets
from infc.utils.sizes import GB

OWN = "capability = 8.9\nmultiprocessors = 66\nmemory_gb = 16\nbandwidth_gb_per_second = 672\nfp16_tflops = 88\n"


def test_targets_are_read_as_people_type_them():
    slots = parse_targets("RTX 4090:20GB, rtx-5090,CPU:1.5 GiB")
    assert [(slot.name, slot.memory) for slot in slots] == [
        ("rtx4090", 20 * GB),
        ("rtx5090", 32 * GB),
        ("cpu", 1.5 * GB),
    ]


@pytest.mark.parametrize(
    ("text", "name", "gigabytes"),
    [
        ("4090", "rtx4090", 24),
        ("NVIDIA GeForce RTX 4060 Ti", "rtx4060ti", 16),
        ("5060 Ti 8GB", "rtx5060ti", 8),
        ("pro6000", "rtxpro6000", 96),
        ("NVIDIA H100 80GB HBM3", "h100", 80),
        ("A100-SXM4-80GB", "a100", 80),
    ],
)
def test_a_card_has_many_spellings(text, name, gigabytes):
    assert (find_card(text).name, find_card(text).memory) == (name, gigabytes * GB)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rtx4091", "Did you mean rtx4090"),
        ("3090 Ti", "give auto or a .toml file"),
        ("cpu,", "Unknown target ''"),
        ("h100:lots", "not a size"),
        ("h100:0GB", "not a size"),
        ("absent.toml", "no target file absent.toml"),
    ],
)
def test_a_bad_target_says_what_would_do(text, message):
    with pytest.raises(InfcError, match=message):
        parse_targets(text)


def test_a_users_file_needs_five_figures_and_may_come_from_windows(tmp_path):
    (file := tmp_path / "RTX 4070 Ti Super.toml").write_bytes(OWN.replace("\n", "\r\n").encode("utf-8-sig"))
    [slot] = parse_targets(f"{file}:12GB")
    assert (slot.name, slot.memory, slot.card.capability) == ("rtx4070tisuper", 12 * GB, 89)
    # The CUDA programming guide gives 99 KB.
    assert slot.card.shared_bytes_per_block == 99 * 1024


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("8.9", "7.5", "capability: choose from 80, 86"),
        ("multiprocessors", "sms", "multiprocessors: Field required"),
        ("672", "nan", "bandwidth_gb_per_second"),
        ("= 16", "= 16 GB", "not TOML in UTF-8.*line 3"),
        ("memory_gb", "shared_bytes_per_block = 232448\nmemory_gb", "at most 101376 on sm_89"),
        ("capability", 'name = "../x"\ncapability', "name: String should match"),
    ],
)
def test_a_bad_file_names_the_field(tmp_path, old, new, message):
    (file := tmp_path / "mine.toml").write_text(OWN.replace(old, new))
    with pytest.raises(InfcError, match=rf"mine\.toml.*{message}"):
        find_card(str(file))


def test_two_cards_cannot_share_a_name(tmp_path):
    (file := tmp_path / "rtx4090.toml").write_text(OWN)
    with pytest.raises(InfcError, match="Two different cards are named rtx4090"):
        options.resolve_targets(f"4090,{file}")


@pytest.mark.parametrize("name", cards())
def test_a_shipped_card_has_a_source_is_recognised_and_prints_a_file_that_reads_back(name, tmp_path):
    card = cards()[name]
    assert card.source and describe_card(replace(simulated_card(card), title="anything")) == card
    (file := tmp_path / f"{name}.toml").write_text(CliRunner().invoke(cli, ["targets", name]).stdout)
    assert find_card(str(file)) == card.model_copy(update={"aliases": ()})


def test_auto_describes_a_card_that_is_not_shipped_and_can_precede_a_cpu(monkeypatch):
    found = PhysicalCard(
        0, "NVIDIA GeForce RTX 4070 Ti SUPER", 89, 66, 101376, 16 * GB, 48 << 20, 2_610_000, 672 * 10**9
    )
    monkeypatch.setattr(CudaPlatform, "_cards", lambda self: [found])
    first, second = options.resolve_targets("auto,cpu")
    assert (first.name, second.name) == ("rtx4070tisuper", "cpu")
    assert (first.card.multiprocessors, first.card.l2_mb, first.card.bandwidth_gb_per_second) == (66, 48, 672)
    # 66 multiprocessors at 512 operations a cycle.
    assert first.card.fp16_tflops == pytest.approx(66 * 512 * 2.61 / 1000, rel=0.01)
