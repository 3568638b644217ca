"""The step table, read back word by word as a kernel reads it."""

import numpy as np
import pytest

from infc.artifact.step import (
    Chunk,
    RecordField,
    SamplingMetadata,
    Step,
    TableHeader,
    table_words,
    token_words,
)


def encoded(*chunks, **kinds):
    table = np.full(table_words(4096, 1000, windows=True), -7, np.int32)
    words = Step(chunks).encode(table, **kinds)
    assert (table[words:] == -7).all()
    return table[:words]


def numbers(*values):
    return np.array(values, np.int32)


def test_one_stream_at_a_thousand_tokens_takes_a_few_hundred_bytes():
    table = encoded(Chunk(numbers(5), 999, np.arange(63, dtype=np.int32), SamplingMetadata(0.7, 20, 0.9)))
    assert table.nbytes < 400


@pytest.mark.parametrize("length", [3, 40])
def test_tokens_sequences_and_samples_share_records_without_overwriting_each_other(length):
    how = SamplingMetadata(0.5, 20, adjusted=numbers(9), penalties=np.float32([2]), biases=np.float32([-1]))
    prompt = np.arange(100, 100 + length, dtype=np.int32)
    table = encoded(
        Chunk(numbers(7), 33, numbers(4, 2, 6), how, adapter=2, window=(2, numbers(11)), state=5),
        Chunk(
            prompt, 0, numbers(8, 9, 10), SamplingMetadata(), [SamplingMetadata()], state=3, saves=[(2, 1)]
        ),
        windows=True,
        states=True,
    )

    def column(field, count=1 + length):
        return [table[field.at(record)] for record in range(count)]

    assert table[: TableHeader.RECORDS].tolist() == [1 + length, 2, 3, 0, 0, 1, 2, 3]
    assert column(RecordField.TOKENS) == [7, *prompt] == token_words(table)[: 1 + length].tolist()
    assert column(RecordField.POSITIONS) == [33, *range(length)]
    assert column(RecordField.SLOTS) == [6 * 16 + 1, *range(128, 128 + length)]
    assert column(RecordField.WINDOW_SLOTS) == [11 * 16 + 1, *range(128, 128 + length)]
    assert column(RecordField.OWNERS) == [0] + [1] * length
    assert column(RecordField.ADAPTERS) == [2] + [0] * length
    assert column(RecordField.SAVES) == [5, -1, 1] + [-1] * (length - 2)
    assert (column(RecordField.STARTS, 2), column(RecordField.ENDS, 2)) == ([0, 1], [1, 1 + length])
    assert (column(RecordField.STATES, 2), column(RecordField.SAMPLED, 3)) == (
        [5, 3],
        [0, length - 1, length],
    )
    assert [table[at : at + 3].tolist() for at in column(RecordField.PAGE_LISTS, 2)] == [
        [4, 2, 6],
        [8, 9, 10],
    ]
    assert table[table[RecordField.WINDOW_LISTS.at()] + 2] == 11
    temperature, top_k, *_, place, count = table[RecordField.SAMPLING.at() :][:8]
    assert (temperature.view(np.float32), top_k, count, table[place]) == (0.5, 20, 1, 9)
    assert table[place + 1 : place + 3].view(np.float32).tolist() == [2, -1]
