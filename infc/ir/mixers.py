"""The definitions of the ops through which tokens meet, which both back ends follow."""

from collections.abc import Callable

import numpy as np

from infc.artifact.step import Step
from infc.formats.kv_cache import PAGE_TOKENS
from infc.ir.graph import Op


def contexts(cache: np.ndarray, step: Step, in_window: bool) -> np.ndarray:
    """Each chunk's whole context in turn. What a window has left behind reads as zeros."""
    parts = []
    for chunk in step.chunks:
        first = chunk.window[0] * PAGE_TOKENS if in_window and chunk.window else 0
        parts += [np.zeros((first, *cache.shape[1:]), np.float32), cache[chunk.slots(first, in_window)]]
    return np.concatenate(parts)


def attend(
    op: Op,
    step: Step,
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    sinks: np.ndarray | None = None,
) -> np.ndarray:
    """Causal attention over `contexts`.

    A `cap` bounds the scores softly, and a sink is a score with no value. With `skips_first`, position 0 is seen
    only by itself.
    """
    heads, width = keys.shape[1:]
    outputs, start = [], 0
    for chunk, rows in zip(step.chunks, np.split(query, step.starts[1:-1]), strict=True):
        context, start = slice(start, start + chunk.end), start + chunk.end
        grouped = rows.reshape(len(rows), heads, -1, width).transpose(1, 2, 0, 3)
        scores = grouped @ keys[context].transpose(1, 2, 0)[:, None] * np.float32(op["scale"])
        if cap := op.attributes.get("cap"):
            scores = np.float32(cap) * np.tanh(scores / np.float32(cap))
        distance = np.arange(chunk.first_position, chunk.end)[:, None] - np.arange(chunk.end)
        scores[..., (distance < 0) | (distance >= (op["window"] or chunk.end))] = -np.inf
        if op.attributes.get("skips_first"):
            scores[..., distance[:, 0] > 0, 0] = -np.inf
        top = scores.max(-1, keepdims=True)
        shares = np.exp(scores - top)
        total = shares.sum(-1, keepdims=True) + (
            0 if sinks is None else np.exp(sinks.reshape(heads, -1, 1, 1) - top)
        )
        mixed = shares / total @ values[context].swapaxes(0, 1)[:, None]
        outputs.append(mixed.transpose(2, 0, 1, 3).reshape(len(rows), -1, width))
    return np.concatenate(outputs)


def convolve(step: Step, inputs: np.ndarray, taps: np.ndarray, states: np.ndarray) -> np.ndarray:
    """Each channel mixes its own latest inputs. The last tap is the newest."""

    def advance(state: np.ndarray, row: int) -> tuple[np.ndarray, np.ndarray]:
        latest = np.concatenate([state, inputs[row, None]])
        return latest[1:], (latest * taps.T).sum(0)

    return _recur(step, states, advance)


def delta_rule(
    step: Step,
    query: np.ndarray,
    keys: np.ndarray,
    values: np.ndarray,
    decays: np.ndarray,
    rates: np.ndarray,
    states: np.ndarray,
) -> np.ndarray:
    """A head's state fades, moves what it gives for the key towards the value, and then answers the query."""
    query, keys = (each.repeat(values.shape[1] // keys.shape[1], 1)[..., None] for each in (query, keys))

    def advance(state: np.ndarray, row: int) -> tuple[np.ndarray, np.ndarray]:
        state = state * decays[row, :, None, None]
        change = (values[row] - (state * keys[row]).sum(1)) * rates[row, :, None]
        state = state + keys[row] * change[:, None]
        return state, (state * query[row]).sum(1)

    return _recur(step, states, advance)


def _recur(
    step: Step, states: np.ndarray, advance: Callable[[np.ndarray, int], tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    outputs: list[np.ndarray] = []
    for chunk in step.chunks:
        state = states[chunk.state].copy() if chunk.first_position else np.zeros_like(states[0])
        saves = dict(chunk.saved_states)
        for count in range(chunk.first_position + 1, chunk.end + 1):
            state, output = advance(state, len(outputs))
            outputs.append(output)
            if count in saves:
                states[saves[count]] = state
    return np.stack(outputs)


def recall(step: Step, cache: np.ndarray) -> np.ndarray:
    """What was written for the position before each token's. Before the first there are zeros."""
    parts = []
    for chunk in step.chunks:
        parts += [np.zeros_like(cache[:1])] * (chunk.first_position == 0)
        parts.append(cache[chunk.slots(max(0, chunk.first_position - 1))[:-1]])
    return np.concatenate(parts)[:, 0]
