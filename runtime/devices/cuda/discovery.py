"""Finds this machine's NVIDIA driver and cards."""

import ctypes
import logging
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from infc.errors import DeviceError
from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.driver import CudaError, Driver
from infc.runtime.devices.cuda.queue import CudaQueue
from infc.targets.catalog import cards
from infc.targets.cuda.card import ARCHITECTURES, Card, plain_name
from infc.targets.cuda.cubin import runs_on
from infc.utils.sizes import GB

_NO_CARD_CODES = "CUDA_ERROR_NO_DEVICE", "CUDA_ERROR_STUB_LIBRARY"
_TIMED_BYTES, _TIMED_COPIES = 32 << 20, 8


def has_nvidia_hardware() -> bool:
    """Whether a card is on the bus, with or without a driver."""
    return any(
        (device / "vendor").read_text().strip() == "0x10de"
        and (device / "class").read_text().startswith("0x03")
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def open_driver() -> Driver | None:
    """The machine's driver, or None if it has no NVIDIA hardware. Hardware with a broken driver is an error."""
    try:
        ctypes.CDLL("libcuda.so.1")
        from infc.runtime.devices.cuda.bindings import BindingsDriver

        return BindingsDriver()
    except (OSError, RuntimeError, CudaError) as error:
        absent = not isinstance(error, CudaError) or error.code in _NO_CARD_CODES
        if absent and not has_nvidia_hardware():
            return None
        raise DeviceError(
            f"The NVIDIA driver does not work ({str(error).rstrip('.')}). Check it with `nvidia-smi`, and check "
            "CUDA_VISIBLE_DEVICES. To go without cards, use `run --device cpu` or `compile --target cpu`."
        ) from None


def free_memory(driver: Driver, card: PhysicalCard) -> int:
    try:
        context = driver.retain_context(card.ordinal)
    except CudaError:
        # The card is full, or another process has it to itself.
        return 0
    try:
        driver.set_context(context)
        return driver.free_memory()
    finally:
        driver.release_context(card.ordinal)


def copy_rate(driver: Driver, card: PhysicalCard) -> float | None:
    """The bytes a second of copies from pinned RAM. An idle link reports a lower speed than it has, so it is timed."""
    with suppress(CudaError), ExitStack() as held:
        context = driver.retain_context(card.ordinal)
        held.callback(driver.release_context, card.ordinal)
        queue = CudaQueue(driver, context, held)
        held.callback(driver.free, address := driver.allocate(_TIMED_BYTES))
        data, begin, end, seconds = queue.pin(_TIMED_BYTES, held, True), queue.event(), queue.event(), []
        assert data is not None
        for _ in range(_TIMED_COPIES):
            begin.record()
            queue.write(address, data)
            end.record()
            end.synchronize()
            seconds.append(end.seconds_since(begin))
        return _TIMED_BYTES / max(min(seconds), 1e-9)
    return None


def desktop_headroom(card: PhysicalCard) -> int:
    """What a load leaves free for a desktop, beside the usual headroom. A desktop's needs grow as windows open.

    Windows pages a full card out to RAM or refuses work on it, while the driver still reports free memory.
    """
    return min(max(GB * (card.has_display or card.in_wsl), card.memory // 10 * card.in_wsl), card.memory // 8)


def describe_card(found: PhysicalCard) -> Card | None:
    """A card as a target, with the memory that a desktop leaves it. None if infc has no code for it."""
    capability = max((known for known in ARCHITECTURES if runs_on(known, found.capability)), default=None)
    if capability is None:
        return None

    bandwidth = found.bytes_per_second / 1e9

    def bandwidth_error(card: Card) -> float:
        return abs(bandwidth / card.bandwidth_gb_per_second - 1) if bandwidth else 0

    def distance(card: Card) -> tuple[float, ...]:
        kind = abs(card.capability - capability), abs(card.multiprocessors - found.multiprocessors)
        return *kind, bandwidth_error(card), abs(card.memory - found.memory)

    like = min(cards().values(), key=distance)
    memory = found.memory - desktop_headroom(found)
    own = {"memory_gb": memory / GB, "shared_bytes_per_block": found.shared_bytes_per_block}
    if distance(like)[:2] == (0, 0) and bandwidth_error(like) < 0.1:
        return like.model_copy(update=own)
    # The driver does not tell the tensor cores' rate.
    scale, clock = found.multiprocessors / like.multiprocessors, found.clock_khz / 1e6 or like.clock_ghz
    return Card.model_validate(
        {
            "name": plain_name(found.title) or "card",
            "title": found.title,
            "capability": capability,
            "multiprocessors": found.multiprocessors,
            "l2_mb": found.l2_bytes / 2**20 or like.l2_mb,
            "clock_ghz": clock,
            "bandwidth_gb_per_second": round(bandwidth or like.bandwidth_gb_per_second * scale),
            "fp16_tflops": round(like.fp16_tflops * scale * clock / like.clock_ghz, 1),
            "int8_speedup": like.int8_speedup,
            "source": f"The card's driver. fp16_tflops is scaled from the {like.title}'s.",
            **own,
        }
    )


def describe_cards(found: Sequence[PhysicalCard]) -> dict[PhysicalCard, Card]:
    """Each card as a target. One that is too old or too new, as a display's may be, is left out with a warning."""
    described = {real: card for real in found if (card := describe_card(real))}
    if left_out := " and ".join(str(real) for real in found if real not in described):
        problem = f"No target has the architecture of this machine's {left_out}"
        if not described:
            raise DeviceError(f"{problem}. Use the CPU or other cards; `infc targets` lists them.")
        logging.getLogger("infc").warning("%s, which will not be used.", problem)
    return described
