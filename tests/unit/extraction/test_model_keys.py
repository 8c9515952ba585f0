"""The stages reject activations of different models."""

import pytest

from cavcore import InputError
from cavcore.extraction.metadata import SetMetadata, check_same_model


def test_rows_of_two_models_are_refused():
    metadata = SetMetadata(role="random", name="random", examples=2, shape=(1,), model_key="a")
    with pytest.raises(InputError, match="different models"):
        check_same_model([metadata, metadata.replace(name="noise", model_key="b")])
