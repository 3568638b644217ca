"""Lists the launches that carry out each kind of kernel on a card."""

from collections.abc import Iterator

from infc.errors import InfcError
from infc.targets.cuda.card import Card
from infc.templates import kernels
from infc.templates.exchange import Exchange
from infc.templates.triton.attention.indexer import indexer_job
from infc.templates.triton.attention.launches import attention_jobs
from infc.templates.triton.attention.pool_blocks import pool_job
from infc.templates.triton.exchange import exchange_job
from infc.templates.triton.jobs import TritonJob
from infc.templates.triton.matmul.launches import linear_jobs
from infc.templates.triton.recurrent.launches import convolution_job, delta_rule_jobs
from infc.templates.triton.rows import lookup_job, row_ops_job
from infc.templates.triton.sampling.launches import sample_jobs
from infc.templates.triton.sampling.selector import choose_path_job, top_tokens_job


def jobs_for(
    kernel: kernels.Kernel, card: Card, deterministic: bool = False, activation_bits: int = 16
) -> Iterator[TritonJob]:
    """Yields a kernel's jobs in launch order. A step runs those whose range holds its rows.

    Tile shapes decide the order of sums, so a deterministic kernel has one cubin for every step.
    """
    match kernel:
        case kernels.Linear():
            yield from linear_jobs(kernel, card, deterministic, activation_bits)
        case kernels.Attention():
            yield from attention_jobs(kernel, card, deterministic)
        case kernels.Indexer():
            yield indexer_job(kernel, card)
        case kernels.PoolBlocks():
            yield pool_job(kernel, card)
        case kernels.Rows():
            yield row_ops_job(kernel, card)
        case kernels.Embedding(columns=width) | kernels.Recall(width=width) | kernels.Shift(width=width):
            yield lookup_job(kernel, card, width)
        case kernels.NgramHash():
            yield lookup_job(kernel, card, width=1)
        case kernels.Convolution():
            yield convolution_job(kernel, card)
        case kernels.DeltaRule():
            yield from delta_rule_jobs(kernel, card, deterministic)
        case kernels.Sample():
            yield from sample_jobs(kernel, card)
        case Exchange():
            yield exchange_job(kernel, card)
        case kernels.TopTokens():
            yield top_tokens_job(kernel, card)
        case kernels.ChoosePath():
            yield choose_path_job(kernel, card)
        case _:
            raise InfcError(
                f"The kernel {kernel.kind} has no launches. Add them in templates/triton/launches.py."
            )
