"""Cuts one device's share out of a packed matrix or a table. No number changes, so nothing is quantised again."""

import numpy as np

from infc.artifact.schema.caches import Cut
from infc.formats.dtypes import numpy_type
from infc.formats.packing import PackedMatrix
from infc.formats.weights import LANES, DenseFormat, packed_shape


def cut_weight(weight: PackedMatrix | np.ndarray, cut: Cut) -> PackedMatrix | np.ndarray:
    """Columns are cut between records. One run of whole row tiles is a view of the weight."""
    places = cut.places
    if not isinstance(weight, PackedMatrix):
        return weight.take(places, cut.axis)
    format, words = weight.format, weight.whole()
    if cut.axis:
        return PackedMatrix(
            format, weight.rows, len(places), words.take(places[:: format.span] // format.span, 1)
        )
    shape, (start, stop) = packed_shape(format, len(places), weight.columns), cut.ranges[0]
    if stop - start == len(places) and start % LANES == 0 and start // LANES + shape[0] <= len(words):
        return PackedMatrix(format, len(places), weight.columns, words[start // LANES :][: shape[0]])
    # Each row is a lane of its tile, whose items are words, or the floats of a dense format.
    item = numpy_type(format.name) if isinstance(format, DenseFormat) else words.dtype
    rows = np.resize(places, shape[0] * LANES)
    lanes = (
        words.reshape(len(words), -1)
        .view(item)
        .reshape(len(words), -1, LANES)[rows // LANES, :, rows % LANES]
    )
    tiles = np.ascontiguousarray(lanes.reshape(shape[0], LANES, -1).swapaxes(1, 2))
    return PackedMatrix(
        format, len(places), weight.columns, tiles.reshape(-1).view(words.dtype).reshape(shape)
    )
