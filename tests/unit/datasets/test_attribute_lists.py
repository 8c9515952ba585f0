"""Reading the attribute files of the CelebA and CUB datasets."""

from pathlib import Path

import numpy as np
import pytest

from cavcore import InputError
from cavcore.datasets.loading import open_sets
from cavcore.datasets.paths import list_example_files

FLAGS = np.array([[1, 1], [0, 1], [1, 0], [0, 0], [0, 1]])  # shape (images, attributes)
CUB_LABEL_FILE = "cub/attributes/image_attribute_labels.txt"


@pytest.fixture
def load_attribute_sets(make_study):
    """Return a function that lists the files of the pool, then of each concept and negatives."""

    def load_sets(path, columns, **options):
        spec = {"path": path, "image_column": "file", **options}
        study = make_study(random=spec, attributes=spec | {"columns": columns})
        return [list(examples.load_items()) for examples in open_sets(study.setups[""])]

    return load_sets


@pytest.mark.parametrize("preamble", ["5\n", "", "CelebA\n\n5\n"])
def test_celeba_format(load_attribute_sets, preamble):
    rows = [f"{k}.jpg {2 * a - 1:2} {2 * b - 1:2}" for k, (a, b) in enumerate(FLAGS)]
    Path("attr.txt").write_text(preamble + "\r\n".join(["5_o_Clock Smiling ", *rows, ""]))
    sets = load_attribute_sets("attr.txt", ["5_o_Clock", "Smiling"], root="img")
    pool, positives, negatives = sets[:3]
    assert pool == [f"img/{k}.jpg" for k in range(5)]
    assert sorted(positives) == ["img/0.jpg", "img/2.jpg"]
    assert negatives[positives.index("img/2.jpg")] == "img/3.jpg"
    Path("attr.txt").write_text("\n".join(["a b", *rows, "5.jpg 1"]))
    with pytest.raises(InputError, match="line 7 has 2 cells"):
        load_attribute_sets("attr.txt", ["a"])


@pytest.fixture
def cub_label_file():
    Path("cub/attributes").mkdir(parents=True)
    Path("attributes.txt").write_text("1 has_bill::curved_(up)\n2 has_wing::blue\n")
    images = (f"{k + 1} 00{k % 2}.Bird/{k}.jpg\n" for k in reversed(range(5)))
    Path("cub/images.txt").write_text("".join(images))
    # The published file also has lines with an extra cell.
    labels = (
        f"{image + 1} {attribute + 1} {flag} 3 {'0 ' * (image == 3)}1.5\n"
        for (image, attribute), flag in np.ndenumerate(FLAGS)
    )
    Path(CUB_LABEL_FILE).write_text("".join(labels))
    return Path(CUB_LABEL_FILE)


def test_cub_format(cub_label_file, load_attribute_sets, open_set):
    positives = load_attribute_sets(CUB_LABEL_FILE, ["has_bill::curved_(up)"])[1]
    assert sorted(positives) == [f"cub/images/000.Bird/{k}.jpg" for k in (0, 2)]
    assert len(open_set(cub_label_file, image_column="file", where={"class": "001.Bird"})) == 2


def test_cub_metadata_files_are_inputs_of_the_set(cub_label_file):
    expected = [cub_label_file, Path("cub/images.txt"), Path("attributes.txt")]
    assert list_example_files(cub_label_file, None) == expected


def test_a_missing_cub_label_is_rejected(cub_label_file, load_attribute_sets):
    cub_label_file.write_text(cub_label_file.read_text().partition("\n")[2])
    with pytest.raises(InputError, match="one line for each image and attribute"):
        load_attribute_sets(CUB_LABEL_FILE, ["has_wing::blue"])
