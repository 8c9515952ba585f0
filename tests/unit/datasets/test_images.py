"""Decoding images in different formats, color modes, bit depths and orientations."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageOps

from cavcore import InputError
from cavcore.datasets.images import check_image_files, open_image
from cavcore.datasets.loading import check_images_readable
from cavcore.datasets.paths import list_example_files

RGB_PIXELS = np.random.default_rng(0).integers(0, 4, (6, 10, 3), np.uint8) * 85
GRAY_PIXELS = RGB_PIXELS[:, :, 0]
IMAGE = Image.fromarray(RGB_PIXELS)
EXIF_ORIENTATION, ROTATE_CLOCKWISE = 0x0112, 6


def save_rotated(path):
    exif = Image.Exif()
    exif[EXIF_ORIENTATION] = ROTATE_CLOCKWISE
    IMAGE.transpose(Image.Transpose.ROTATE_90).save(path, "PNG", exif=exif)


@pytest.mark.parametrize(
    "save_image",
    [
        lambda path: IMAGE.save(path, "WEBP", lossless=True),
        lambda path: IMAGE.convert("RGBA").save(path, "PNG"),
        lambda path: IMAGE.convert("CMYK").save(path, "TIFF"),
        lambda path: IMAGE.quantize(256).save(path, "GIF"),
        save_rotated,
    ],
    ids=["webp", "rgba", "cmyk", "palette", "rotated"],
)
def test_pixels_do_not_depend_on_the_file_format(save_image):
    save_image("image.JPG")
    np.testing.assert_array_equal(open_image("image.JPG"), RGB_PIXELS)


@pytest.mark.parametrize(
    "pixels",
    [GRAY_PIXELS, GRAY_PIXELS.astype(np.uint16) * 257, GRAY_PIXELS.astype(np.float32) / 255],
)
def test_grayscale_is_scaled_to_8_bits(pixels):
    Image.fromarray(pixels).save("gray.tif")
    np.testing.assert_array_equal(open_image("gray.tif"), np.dstack([GRAY_PIXELS] * 3))


def test_12_bit_values_in_a_16_bit_file_are_rejected():
    Image.fromarray(np.arange(4096, dtype=np.uint16).reshape(64, 64)).save("scan.tif")
    with pytest.raises(InputError, match=r"scan\.tif: its values run from 0 to 4095"):
        open_image("scan.tif")


def test_transparent_pixels_become_white():
    Image.fromarray(np.dstack([RGB_PIXELS, 0 * GRAY_PIXELS])).save("transparent.png")
    assert np.asarray(open_image("transparent.png")).min() == 255


def test_one_error_lists_all_unreadable_images(tmp_path):
    IMAGE.resize((300, 300)).save("valid.jpg")
    Path("truncated.jpg").write_bytes(Path("valid.jpg").read_bytes()[:2000])
    Path("page.png").write_text("<html>")
    with pytest.raises(InputError, match=r"(?s)2 of the images.*page.png.*truncated.jpg"):
        check_image_files(list_example_files(tmp_path, None))


def test_unusual_real_images_are_decoded(real_data):
    files = list_example_files(real_data / "odd_images", None)
    assert [open_image(file).mode for file in files] == ["RGB"] * 14
    width, height = open_image(real_data / "odd_images" / "Landscape_8.jpg").size
    assert width > height


def test_avif_is_decoded():
    Image.new("RGB", (16, 16), (200, 30, 30)).save("red.avif")
    assert open_image("red.avif").getpixel((8, 8)) == pytest.approx((200, 30, 30), abs=4)


def test_heic_is_decoded_upright_and_checked_for_truncation(open_set):
    upright = Image.linear_gradient("L").resize((64, 128)).convert("RGB")
    rotated = upright.transpose(Image.Transpose.ROTATE_90)
    rotated.getexif()[EXIF_ORIENTATION] = ROTATE_CLOCKWISE
    assert ImageOps.exif_transpose(rotated).size == upright.size
    Path("photos").mkdir()
    rotated.save("photos/a.HEIC", exif=rotated.getexif().tobytes(), quality=95)
    expected = pytest.approx(np.asarray(upright, float), abs=8)
    assert np.asarray(open_image("photos/a.HEIC")) == expected
    Path("photos/b.heic").write_bytes(Path("photos/a.HEIC").read_bytes()[:-300])
    with pytest.raises(InputError, match=r"1 of the images cannot be read.*\n.*b\.heic"):
        check_images_readable([open_set("photos")])


def test_heic_without_its_decoder_names_the_extra():
    IMAGE.save("photo.jpg", "HEIF")
    program = (
        "import sys; sys.modules['pillow_heif'] = None\n"
        "from cavcore.datasets.images import check_image_files; check_image_files(['photo.jpg'])"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    message = process.stderr.splitlines()[-1]
    assert "photo.jpg is a HEIC image" in message
    assert "cavcore[heic]" in message
