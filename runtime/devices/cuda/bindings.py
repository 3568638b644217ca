"""The real driver, through `cuda-bindings`."""

import ctypes
import platform
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from infc.runtime.devices.base import PhysicalCard
from infc.runtime.devices.cuda.driver import CudaError


def _call(function: Callable[..., tuple[Any, ...]], *arguments: object) -> Any:
    status, *results = function(*arguments)
    if status != cu.CUresult.CUDA_SUCCESS:
        raise CudaError(status.name, f"{function.__name__} failed.")
    return results[0] if results else None


class BindingsDriver:
    def __init__(self) -> None:
        _call(cu.cuInit, 0)
        # cuda-bindings 13 asks for a second version of this call, which drivers before CUDA 12.8 lack.
        self._elapsed = ctypes.CDLL("libcuda.so.1").cuEventElapsedTime
        self._elapsed.argtypes = [ctypes.c_void_p] * 3

    def version(self) -> int:
        return _call(cu.cuDriverGetVersion)

    def cards(self) -> list[PhysicalCard]:
        return [self._describe(ordinal) for ordinal in range(_call(cu.cuDeviceGetCount))]

    def _describe(self, ordinal: int) -> PhysicalCard:
        device = _call(cu.cuDeviceGet, ordinal)

        def attribute(name: str) -> int:
            return _call(
                cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), device
            )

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
        return int(_call(cu.cuDevicePrimaryCtxRetain, _call(cu.cuDeviceGet, ordinal)))

    def release_context(self, ordinal: int) -> None:
        _call(cu.cuDevicePrimaryCtxRelease, _call(cu.cuDeviceGet, ordinal))

    def set_context(self, context: int) -> None:
        _call(cu.cuCtxSetCurrent, context)

    def free_memory(self) -> int:
        return _call(cu.cuMemGetInfo)

    def allocate(self, size: int) -> int:
        return int(_call(cu.cuMemAlloc, size))

    def free(self, address: int) -> None:
        _call(cu.cuMemFree, address)

    def allocate_pinned(self, size: int) -> int:
        return int(_call(cu.cuMemHostAlloc, size, cu.CU_MEMHOSTALLOC_PORTABLE))

    def free_pinned(self, address: int) -> None:
        _call(cu.cuMemFreeHost, address)

    def copy_to_device(self, address: int, host: int, size: int, stream: int) -> None:
        _call(cu.cuMemcpyHtoDAsync, address, host, size, stream)

    def copy_to_host(self, host: int, address: int, size: int, stream: int) -> None:
        _call(cu.cuMemcpyDtoHAsync, host, address, size, stream)

    def copy_on_device(self, target: int, source: int, size: int, stream: int) -> None:
        _call(cu.cuMemcpyDtoDAsync, target, source, size, stream)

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

    def create_stream(self) -> int:
        return int(_call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING.value))

    def destroy_stream(self, stream: int) -> None:
        _call(cu.cuStreamDestroy, stream)

    def synchronize_stream(self, stream: int) -> None:
        _call(cu.cuStreamSynchronize, stream)

    def create_event(self) -> int:
        return int(_call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DEFAULT.value))

    def destroy_event(self, event: int) -> None:
        _call(cu.cuEventDestroy, event)

    def record_event(self, event: int, stream: int) -> None:
        _call(cu.cuEventRecord, event, stream)

    def wait_event(self, stream: int, event: int) -> None:
        _call(cu.cuStreamWaitEvent, stream, event, 0)

    def synchronize_event(self, event: int) -> None:
        _call(cu.cuEventSynchronize, event)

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
        return int(_call(cu.cuModuleLoadData, image + b"\0"))

    def unload_module(self, module: int) -> None:
        _call(cu.cuModuleUnload, module)

    def get_function(self, module: int, name: str) -> int:
        return int(_call(cu.cuModuleGetFunction, module, name.encode()))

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

    def begin_capture(self, stream: int) -> None:
        _call(cu.cuStreamBeginCapture, stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)

    def end_capture(self, stream: int) -> int:
        return int(_call(cu.cuStreamEndCapture, stream))

    def instantiate_graph(self, graph: int) -> int:
        return int(_call(cu.cuGraphInstantiate, graph, 0))

    def destroy_graph(self, graph: int) -> None:
        _call(cu.cuGraphDestroy, graph)

    def launch_executable(self, executable: int, stream: int) -> None:
        _call(cu.cuGraphLaunch, executable, stream)

    def destroy_executable(self, executable: int) -> None:
        _call(cu.cuGraphExecDestroy, executable)
