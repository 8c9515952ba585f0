"""Writing a shard of activations."""

import h5py
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cavcore.extraction.metadata import SetMetadata
from cavcore.io.activations import ShardWriter
from cavcore.utils.arrays import compute_row_checksums


@given(
    row_count=st.integers(1, 50),
    width=st.sampled_from([3, 16_384, 16_385, 20_480, 21_000]),
    batch_count=st.integers(1, 9),
    seed=st.integers(0, 99),
)
def test_rows_can_be_written_in_any_order(row_count, width, batch_count, seed):
    rng = np.random.default_rng(seed)
    rows, batch_indices = (
        rng.random((row_count, width), np.float32),
        rng.integers(batch_count, size=row_count),
    )
    metadata = SetMetadata(role="random", name="random", examples=row_count, shape=(width,))
    with h5py.File("shard", "w", driver="core", backing_store=False) as file:
        writer = ShardWriter(file, row_count, width)
        for batch in np.unique(batch_indices):
            writer.write_rows(np.flatnonzero(batch_indices == batch), rows[batch_indices == batch])
        writer.write_metadata(metadata, np.empty((row_count, 0)))
        np.testing.assert_array_equal(file["rows"][:], rows)
        np.testing.assert_array_equal(file["checksums"][:], compute_row_checksums(rows))
