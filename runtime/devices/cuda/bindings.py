"""The `Driver` that calls NVIDIA's library, through `cuda-bindings`."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.driver import CudaError


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    """The call's first result, if it has any. A handle or an address becomes an integer."""
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CudaError(status.name, f"{function.__name__} failed.")
    return None if not results else results[0] if isinstance(results[0], bytes) else int(results[0])


def _method(function: Callable[..., tuple[Any, ...]], *last: object) -> Any:
    """A `Driver` method that is one call, with the method's own arguments and then these."""
    return lambda self, *arguments: _call(function, *arguments, *last)


class BindingsDriver:
    version = _method(cu.cuDriverGetVersion)
    set_context = _method(cu.cuCtxSetCurrent)
    free_memory = _method(cu.cuMemGetInfo)
    allocate = _method(cu.cuMemAlloc)
    free = _method(cu.cuMemFree)
    allocate_pinned = _method(cu.cuMemHostAlloc, cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP)
    map_pinned = _method(cu.cuMemHostGetDevicePointer, 0)
    free_pinned = _method(cu.cuMemFreeHost)
    copy_to_device = _method(cu.cuMemcpyHtoDAsync)
    copy_to_host = _method(cu.cuMemcpyDtoHAsync)
    copy_on_device = _method(cu.cuMemcpyDtoDAsync)
    create_stream = _method(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value)
    destroy_stream = _method(cu.cuStreamDestroy)
    synchronize_stream = _method(cu.cuStreamSynchronize)
    create_event = _method(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DEFAULT.value)
    destroy_event = _method(cu.cuEventDestroy)
    record_event = _method(cu.cuEventRecord)
    wait_event = _method(cu.cuStreamWaitEvent, 0)
    synchronize_event = _method(cu.cuEventSynchronize)
    unload_module = _method(cu.cuModuleUnload)
    begin_capture = _method(
        cu.cuStreamBeginCapture, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
    )
    end_capture = _method(cu.cuStreamEndCapture)
    instantiate_graph = _method(cu.cuGraphInstantiate, 0)
    destroy_graph = _method(cu.cuGraphDestroy)
    launch_executable = _method(cu.cuGraphLaunch)
    destroy_executable = _method(cu.cuGraphExecDestroy)

    def __init__(self) -> None:
        _call(cu.cuInit, 0)
        # cuda-bindings 13 asks for a second version of this call, which drivers before CUDA 12.8 lack.
        self._elapsed = ctypes.CDLL("libcuda.so.1").cuEventElapsedTime
        self._elapsed.argtypes = [ctypes.c_void_p] * 3

    def cards(self) -> list[PhysicalCard]:
        return [self._describe(ordinal) for ordinal in range(_call(cu.cuDeviceGetCount))]

    def _describe(self, ordinal: int) -> PhysicalCard:
        device = _call(cu.cuDeviceGet, ordinal)

        def attribute(name: str) -> int:
            number = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return _call(cu.cuDeviceGetAttribute, number, device)

        return PhysicalCard(
            ordinal=ordinal,
            title=_call(cu.cuDeviceGetName, 256, device).partition(b"\0")[0].decode(errors="replace"),
            capability=10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR"),
            multiprocessors=attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes_per_block=attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
            memory=_call(cu.cuDeviceTotalMem, device),
            l2_bytes=attribute("L2_CACHE_SIZE"),
            clock_khz=attribute("CLOCK_RATE"),
            # Two transfers a cycle, from kilohertz and bits.
            bytes_per_second=250 * attribute("MEMORY_CLOCK_RATE") * attribute("GLOBAL_MEMORY_BUS_WIDTH"),
            # The driver limits a kernel's time on a card that draws a desktop.
            has_display=bool(attribute("KERNEL_EXEC_TIMEOUT")),
            in_wsl="microsoft" in platform.release().lower(),
        )

    def retain_context(self, ordinal: int) -> int:
        return _call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, ordinal))

    def release_context(self, ordinal: int) -> None:
        _call(cu.cuDevicePrimaryCtxRelease, _call(cu.cuDeviceGet, ordinal))

    def can_access_peer(self, ordinal: int, peer: int) -> bool:
        return bool(
            _call(cu.cuDeviceCanAccessPeer, _call(cu.cuDeviceGet, ordinal), _call(cu.cuDeviceGet, peer))
        )

    def enable_peer_access(self, context: int) -> None:
        (status,) = cu.cuCtxEnablePeerAccess(context, 0)
        if status not in (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED):
            raise CudaError(status.name, "cuCtxEnablePeerAccess failed.")

    def copy_rows(
        self, to_device: bool, address: int, pitch: int, host: int, shape: tuple[int, ...], stream: int
    ) -> None:
        copy, kinds = cu.CUDA_MEMCPY2D(), cu.CUmemorytype
        copy.Height, copy.WidthInBytes = shape
        if to_device:
            copy.srcMemoryType, copy.srcHost, copy.srcPitch = kinds.CU_MEMORYTYPE_HOST, host, shape[1]
            copy.dstMemoryType, copy.dstDevice, copy.dstPitch = kinds.CU_MEMORYTYPE_DEVICE, address, pitch
        else:
            copy.srcMemoryType, copy.srcDevice, copy.srcPitch = kinds.CU_MEMORYTYPE_DEVICE, address, pitch
            copy.dstMemoryType, copy.dstHost, copy.dstPitch = kinds.CU_MEMORYTYPE_HOST, host, shape[1]
        _call(cu.cuMemcpy2DAsync, copy, stream)

    def query_event(self, event: int) -> bool:
        (status,) = cu.cuEventQuery(event)
        if status not in (cu.CUresult.CUDA_SUCCESS, cu.CUresult.CUDA_ERROR_NOT_READY):
            raise CudaError(status.name, "cuEventQuery failed.")
        return status == cu.CUresult.CUDA_SUCCESS

    def elapsed_milliseconds(self, start: int, end: int) -> float:
        elapsed = ctypes.c_float()
        if status := self._elapsed(ctypes.byref(elapsed), start, end):
            raise CudaError(cu.CUresult(status).name, "cuEventElapsedTime failed.")
        return elapsed.value

    def load_module(self, image: bytes) -> int:
        # PTX is read as a C string.
        return _call(cu.cuModuleLoadData, image + b"\0")

    def get_function(self, module: int, name: str) -> int:
        return _call(cu.cuModuleGetFunction, module, name.encode())

    def allow_shared_memory(self, function: int, size: int) -> None:
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _call(cu.cuFuncSetAttribute, function, attribute, size)

    def prefer_carveout(self, function: int, percent: int) -> None:
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
        _call(cu.cuFuncSetAttribute, function, attribute, percent)

    def launch(
        self,
        function: int,
        grid: tuple[int, int, int],
        threads: int,
        shared: int,
        stream: int,
        arguments: Sequence[int],
        overlapping: bool = False,
    ) -> None:
        parameters = tuple(arguments), (ctypes.c_void_p,) * len(arguments)
        if not overlapping:
            _call(cu.cuLaunchKernel, function, *grid, threads, 1, 1, shared, stream, parameters, 0)
            return
        attribute, config = cu.CUlaunchAttribute(), cu.CUlaunchConfig()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared, stream
        config.attrs, config.numAttrs = [attribute], 1
        _call(cu.cuLaunchKernelEx, config, function, parameters, 0)
