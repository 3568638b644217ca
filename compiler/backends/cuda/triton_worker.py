"""A process that compiles Triton source. It reads one Order after another, and answers each."""

import os
import pickle
import signal
import tempfile
import traceback

import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas
from triton.compiler import ASTSource, make_backend

from infc.compiler.backends.cuda.kernel_source import load_source
from infc.compiler.backends.cuda.triton_pool import CompileRequest, CompileResult
from infc.compiler.backends.cuda.workarounds import apply_workarounds


def compile_request(order: CompileRequest) -> CompileResult:
    function = load_source(order.source)[order.entry]
    signature = dict(function.fn.__annotations__)
    # Without this promise of alignment, every wide load is split into single elements.
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(signature))}
    options = {"num_warps": order.warps, "num_stages": order.stages, "enable_fp_fusion": True}
    # Left to itself, ptxas saves registers for an occupancy that shared memory rules out, and pays in the loop.
    options["maxnreg"] = min(255, 2048 // order.warps)
    os.environ["DISABLE_MMA_V3"] = str(int(not order.warp_groups))
    # Triton miscompiles several of our kinds of loop for sm_100's own tensor-core instructions.
    os.environ["DISABLE_MMA_V5"] = "1"
    target = GPUTarget("cuda", order.capability, 32)
    kernel = triton.compile(ASTSource(function, signature, {}, aligned), target, options)
    # The runtime passes null for the two scratch pointers that Triton appends.
    assert not kernel.metadata.global_scratch_size and not kernel.metadata.profile_scratch_size
    toolkit = int(get_ptxas(order.capability).version.split(".")[0])
    backend = make_backend(target)
    ptx, cubin, hazard = apply_workarounds(
        kernel.asm["ptx"],
        kernel.asm["cubin"],
        lambda ptx: backend.make_cubin(ptx, {}, backend.parse_options(options), order.capability),
    )
    return CompileResult(cubin, ptx, kernel.metadata.shared, toolkit, hazard)


def serve() -> None:
    # The parent ends this process, and whatever Triton prints must stay out of the answers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "wb")
    orders = os.fdopen(0, "rb")
    while orders.peek(1):
        order = pickle.load(orders)
        with tempfile.TemporaryFile("w+", errors="replace") as printed:
            for descriptor in 1, 2:
                os.dup2(printed.fileno(), descriptor)
            try:
                answer: CompileResult | str = compile_request(order)
            except Exception as error:
                # After its first line, a failed pass prints the whole module.
                printed.seek(0)
                answer = "".join([*traceback.format_exception(error, limit=0), printed.readline(500)])
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
