"""Runs `infc ARGUMENTS` with the simulated driver behind the C ABI, where the real `cuda-bindings` finds it.

Usage: stub_libcuda.py CARD,CARD run ARTIFACT ...   The numbers here are those of cuda.h.
$STUB_FAULT is "hang", or "memory" to refuse the first graph of a model and all pinned memory.
"""

import ctypes
import os
import sys
import traceback
from ctypes import c_int, c_uint, c_uint64

from infc.artifact.reader import Artifact
from infc.cli import main
from infc.runtime.checks import kernels
from infc.simulator.driver import SimulatedDriver, simulated_card
from infc.targets.catalog import parse_targets

driver = SimulatedDriver(
    [simulated_card(slot.card) for slot in parse_targets(sys.argv.pop(1))], [Artifact(sys.argv[2])]
)


def put(address, value, kind=c_uint64):
    kind.from_address(address).value = value


def expect(value, wanted):
    assert value == wanted, (value, wanted)


def attribute(out, which, device):
    card = driver.cards()[device]
    put(
        out,
        {
            75: card.capability // 10,
            76: card.capability % 10,
            16: card.multiprocessors,
            97: card.shared_bytes_per_block,
            13: card.clock_khz,
            17: card.has_display,
            36: card.bytes_per_second // 64_000,
            37: 256,
            38: card.l2_bytes,
        }[which],
        c_int,
    )


def load_module(out, image):
    # An image has no length, so compare in pieces until one candidate is left.
    candidates, length = list(driver.images), 0
    while len(candidates) > 1:
        length += 256
        candidates = [known for known in candidates if known[:length] == ctypes.string_at(image, length)]
    put(out, driver.load_module(ctypes.string_at(image, len(candidates[0]))))


def launch(
    function, x, y, z, threads, threads_y, threads_z, shared, stream, parameters, extra, overlapping=False
):
    expect((threads_y, threads_z, extra), (1, 1, 0))
    count = len(driver._objects[function].image.cubin.parameter_sizes)
    arguments = [
        c_uint64.from_address(address).value for address in (c_uint64 * count).from_address(parameters)
    ]
    driver.launch(function, (x, y, z), threads, shared, stream, arguments, overlapping)


class LaunchConfig(ctypes.Structure):
    _fields_ = (("sizes", c_uint * 7), ("stream", c_uint64), ("attributes", c_uint64), ("count", c_uint))


def launch_with_attributes(address, function, parameters, extra):
    config = LaunchConfig.from_address(address)
    kind, _, value = (c_int * 3).from_address(config.attributes)
    expect((config.count, kind, value), (1, 6, 1))
    launch(function, *config.sizes, config.stream, parameters, extra, overlapping=True)


class Side(ctypes.Structure):
    """Half of CUDA_MEMCPY2D."""

    _fields_ = (
        ("x", c_uint64),
        ("y", c_uint64),
        ("kind", c_uint),
        *((name, c_uint64) for name in ("host", "device", "array", "pitch")),
    )


def copy_rows(description, stream):
    source, target = (Side * 2).from_address(description)
    width, height = (c_uint64 * 2).from_address(description + 2 * ctypes.sizeof(Side))
    host, card = (source, target) if source.kind == 1 else (target, source)
    expect((host.kind, card.kind, host.pitch, host.x, host.y, card.x, card.y), (1, 2, width, 0, 0, 0, 0))
    driver.copy_rows(host is source, card.device, card.pitch, host.host, (height, width), stream)


class Status(int):
    pass


NOT_READY = 600


def device_name(out, size, device):
    title = driver.cards()[device].title.encode()
    ctypes.memmove(out, title + b"\0junk", len(title) + 5)


# In a signature, p is a pointer or a size, and i is a 32-bit number.
FUNCTIONS = {
    "cuInit": ("i", lambda flags: expect(flags, 0)),
    "cuDriverGetVersion": ("p", lambda out: put(out, driver.version(), c_int)),
    "cuDeviceGetCount": ("p", lambda out: put(out, len(driver.cards()), c_int)),
    "cuDeviceGet": ("pi", lambda out, ordinal: put(out, ordinal, c_int)),
    "cuDeviceGetName": ("pii", device_name),
    "cuDeviceGetAttribute": ("pii", attribute),
    "cuDeviceTotalMem": ("pi", lambda out, device: put(out, driver.cards()[device].memory)),
    "cuDevicePrimaryCtxRetain": ("pi", lambda out, device: put(out, driver.retain_context(device))),
    "cuDevicePrimaryCtxRelease": ("i", driver.release_context),
    "cuCtxSetCurrent": ("p", driver.set_context),
    "cuMemGetInfo": ("pp", lambda free, total: (put(free, driver.free_memory()), put(total, 0))),
    "cuMemAlloc": ("pp", lambda out, size: put(out, driver.allocate(size))),
    "cuMemFree": ("p", driver.free),
    "cuMemHostAlloc": (
        "ppi",
        lambda out, size, flags: (expect(flags, 3), put(out, driver.allocate_pinned(size))),
    ),
    "cuMemHostGetDevicePointer": (
        "ppi",
        lambda out, host, flags: (expect(flags, 0), put(out, driver.map_pinned(host))),
    ),
    "cuDeviceCanAccessPeer": (
        "pii",
        lambda out, device, peer: put(out, driver.can_access_peer(device, peer), c_int),
    ),
    "cuCtxEnablePeerAccess": (
        "pi",
        lambda context, flags: (expect(flags, 0), driver.enable_peer_access(context)),
    ),
    "cuMemFreeHost": ("p", driver.free_pinned),
    "cuMemcpyHtoDAsync": ("pppp", driver.copy_to_device),
    "cuMemcpyDtoHAsync": ("pppp", driver.copy_to_host),
    "cuMemcpyDtoDAsync": ("pppp", driver.copy_on_device),
    "cuStreamCreate": ("pi", lambda out, flags: (expect(flags, 1), put(out, driver.create_stream()))),
    "cuStreamDestroy": ("p", driver.destroy_stream),
    "cuStreamSynchronize": ("p", driver.synchronize_stream),
    "cuEventCreate": ("pi", lambda out, flags: (expect(flags, 0), put(out, driver.create_event()))),
    "cuEventDestroy": ("p", driver.destroy_event),
    "cuEventRecord": ("pp", driver.record_event),
    "cuEventSynchronize": ("p", driver.synchronize_event),
    "cuEventQuery": ("p", lambda event: Status(0 if driver.query_event(event) else NOT_READY)),
    "cuEventElapsedTime": (
        "ppp",
        lambda out, start, end: put(out, driver.elapsed_milliseconds(start, end), ctypes.c_float),
    ),
    "cuMemcpy2DAsync": ("pp", copy_rows),
    "cuStreamWaitEvent": (
        "ppi",
        lambda stream, event, flags: (expect(flags, 0), driver.wait_event(stream, event)),
    ),
    "cuModuleLoadData": ("pp", load_module),
    "cuModuleUnload": ("p", driver.unload_module),
    "cuModuleGetFunction": (
        "ppp",
        lambda out, module, name: put(out, driver.get_function(module, ctypes.string_at(name).decode())),
    ),
    "cuFuncSetAttribute": (
        "pii",
        lambda function, which, size: {8: driver.allow_shared_memory, 9: driver.prefer_carveout}[which](
            function, c_int(size).value
        ),
    ),
    "cuLaunchKernel": ("piiiiiiippp", launch),
    "cuLaunchKernelEx": ("pppp", launch_with_attributes),
    "cuStreamBeginCapture": ("pi", lambda stream, mode: (expect(mode, 1), driver.begin_capture(stream))),
    "cuStreamEndCapture": ("pp", lambda stream, out: put(out, driver.end_capture(stream))),
    "cuGraphInstantiateWithFlags": (
        "ppp",
        lambda out, graph, flags: put(out, driver.instantiate_graph(graph)),
    ),
    "cuGraphDestroy": ("p", driver.destroy_graph),
    "cuGraphLaunch": ("pp", driver.launch_executable),
    "cuGraphExecDestroy": ("p", driver.destroy_executable),
}
OUT_OF_MEMORY = 2
refusals = [Status(OUT_OF_MEMORY)]


def hang(event):
    driver._finish = lambda work: os._exit(98)
    return Status(NOT_READY)


def instantiate_graph(out, graph, flags):
    if refusals and len(driver._objects[graph].work) > 4:
        return refusals.pop()
    return put(out, driver.instantiate_graph(graph))


driver.peer_memory = os.environ.get("STUB_PEER_MEMORY", "absent")
if os.environ["STUB_FAULT"] == "hang":
    kernels.KERNEL_TIMEOUT_SECONDS, FUNCTIONS["cuEventQuery"] = 0.01, ("p", hang)
if os.environ["STUB_FAULT"] == "memory":
    FUNCTIONS["cuGraphInstantiateWithFlags"] = "ppp", instantiate_graph
    FUNCTIONS["cuMemHostAlloc"] = "ppi", lambda out, size, flags: Status(OUT_OF_MEMORY)
    # This run has --no-overlap.
    del FUNCTIONS["cuLaunchKernelEx"]


def callback(signature, function):
    def call(*arguments):
        try:
            result = function(*arguments)
        except Exception:
            traceback.print_exc()
            os._exit(99)
        return result if isinstance(result, Status) else 0

    return ctypes.CFUNCTYPE(c_int, *(c_uint64 if letter == "p" else c_uint for letter in signature))(call)


callbacks = {name.encode(): callback(*entry) for name, entry in FUNCTIONS.items()}
resolver = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(
    lambda name: ctypes.cast(callbacks[name], ctypes.c_void_p).value if name in callbacks else None
)
ctypes.c_void_p.in_dll(ctypes.CDLL("libcuda.so.1"), "resolver").value = ctypes.cast(
    resolver, ctypes.c_void_p
).value
try:
    main()
finally:
    assert driver.is_idle
