"""The process that compiles Triton source. It reads one pickled request after another, and answers each."""

import hashlib
import linecache
import os
import pickle
import signal
import tempfile
import traceback
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend

from infc.compiler.backends.cuda.triton_pool import CompileRequest, CompileResult
from infc.compiler.backends.cuda.workarounds import apply_workarounds


def load_source(source: str) -> dict[str, Any]:
    """Executes a generated module and returns its names. Triton reads the text through `linecache`, not from a file."""
    name = "infc_kernel_" + hashlib.sha256(source.encode()).hexdigest()[:16]
    linecache.cache[f"{name}.py"] = len(source), None, source.splitlines(keepends=True), f"{name}.py"
    namespace: dict[str, Any] = {"__name__": name}
    exec(compile(source, f"{name}.py", "exec", dont_inherit=True), namespace)
    return namespace


def compile_request(request: CompileRequest) -> CompileResult:
    function = load_source(request.source)[request.entry]
    signature = dict(function.fn.__annotations__)
    # Without this promise of alignment, every wide load is split into single elements.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    options = {"num_warps": request.warps, "num_stages": request.stages, "enable_fp_fusion": True}
    # Left to itself, ptxas saves registers for an occupancy that shared memory rules out, and pays in the loop.
    options["maxnreg"] = min(255, 2048 // request.warps)
    os.environ["DISABLE_MMA_V3"] = str(int(not request.warp_groups))
    # Triton miscompiles several of our kinds of loop for sm_100's own tensor-core instructions.
    os.environ["DISABLE_MMA_V5"] = "1"
    target = GPUTarget("cuda", request.capability, 32)
    kernel = triton.compile(ASTSource(function, signature, {}, aligned), target, options)
    # The runtime passes null for the two scratch pointers that Triton appends.
    assert not kernel.metadata.global_scratch_size and not kernel.metadata.profile_scratch_size
    toolkit = int(get_ptxas(request.capability).version.split(".")[0])
    backend = make_backend(target)
    ptx, cubin, hazard = apply_workarounds(
        kernel.asm["ptx"],
        kernel.asm["cubin"],
        lambda ptx: backend.make_cubin(ptx, {}, backend.parse_options(options), request.capability),
    )
    return CompileResult(cubin, ptx, kernel.metadata.shared, toolkit, hazard)


def serve() -> None:
    # The parent ends this process, and whatever Triton prints must stay out of the replies.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    replies = os.fdopen(os.dup(1), "wb")
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        request = pickle.load(requests)
        with tempfile.TemporaryFile("w+", errors="replace") as printed:
            for descriptor in 1, 2:
                os.dup2(printed.fileno(), descriptor)
            try:
                reply: CompileResult | str = compile_request(request)
            except Exception as error:
                # After its first line, a failed pass prints the whole module.
                printed.seek(0)
                reply = "".join([*traceback.format_exception(error, limit=0), printed.readline(500)])
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    serve()
