"""Decoding image files to upright sRGB, as an image viewer displays them."""

import io
import re
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageOps

from cavcore.utils.errors import InputError, prefix_errors
from cavcore.utils.threads import get_thread_count, map_in_threads

_MAX_REPORTED_FILE_COUNT = 200
_PREFETCH_COUNT = 16
# An image whose maximum is below white divided by this probably has another range, such as 12 bits.
_MAX_RANGE_RATIO = 15
_HEIC_HEADER = re.compile(rb"(?s).{4}ftyp(hei[cxms]|hev[cxms]|m[is]f1)")
_HEIC_HEADER_BYTES = 12
_DECODING_ERRORS = (OSError, ValueError, SyntaxError, EOFError, RuntimeError)

with suppress(ModuleNotFoundError):  # installed by the extra `heic`
    from pillow_heif import register_heif_opener

    register_heif_opener(thumbnails=False, depth_images=False, aux_images=False)


class MissingDecoderError(InputError):
    """An image's format needs an optional dependency that is not installed."""


def _open_file(path: str | Path) -> Image.Image:
    try:
        return Image.open(path)
    except Image.UnidentifiedImageError as error:
        with open(path, "rb") as file:  # phones also save HEIC files with the suffix .jpg
            if "HEIF" in Image.OPEN or not _HEIC_HEADER.match(file.read(_HEIC_HEADER_BYTES)):
                raise
        raise MissingDecoderError(
            f"{path} is a HEIC image, and reading it needs the extra `heic`: "
            'pip install "cavcore[heic]", which installs pillow-heif.'
        ) from error


def _scale_to_8_bits(image: Image.Image) -> Image.Image:
    """Scale a 16-bit or float grayscale image, which Pillow's conversion would clip."""
    values = np.asarray(image)
    white = 1.0 if image.mode == "F" else 65535
    if values.min() < 0 or not white / _MAX_RANGE_RATIO <= values.max() <= white:
        raise InputError(
            f"its values run from {values.min():g} to {values.max():g}, where 0 is black and "
            f"{white:g} is white. Rescale the file, or rescale the image in model.preprocess."
        )
    return Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))


def _convert_to_srgb(image: Image.Image, icc_profile: bytes) -> Image.Image:
    try:
        profile = ImageCms.ImageCmsProfile(io.BytesIO(icc_profile))
        if "srgb" in ImageCms.getProfileDescription(profile).lower():
            return image
        target = ImageCms.createProfile("sRGB")
        return ImageCms.profileToProfile(image, profile, target, outputMode="RGB") or image
    except (OSError, ImageCms.PyCMSError):
        return image  # viewers also ignore a profile that is corrupt or for another color space


def open_image(
    source: str | Path | Image.Image, draft: bool = False, keep_bit_depth: bool = False
) -> Image.Image:
    """Return the first frame of an image as upright sRGB, composited on white.

    `draft` decodes a JPEG at its lowest resolution. `keep_bit_depth` leaves a grayscale image of
    over 8 bits unconverted; otherwise InputError is raised if its value range is ambiguous.
    """
    with nullcontext(source) if isinstance(source, Image.Image) else _open_file(source) as file:
        if draft:
            file.draft(None, (1, 1))
        icc_profile = file.info.get("icc_profile")
        image = ImageOps.exif_transpose(file)
    if image.mode == "F" or image.mode.startswith("I"):
        if keep_bit_depth:
            return image
        with prefix_errors("" if isinstance(source, Image.Image) else str(source)):
            image = _scale_to_8_bits(image)
    alpha = None
    if image.has_transparency_data:
        image = image.convert("RGBA")
        alpha = image.getchannel("A")
    if image.mode != "CMYK":
        image = image.convert("RGB")
    image = (_convert_to_srgb(image, icc_profile) if icc_profile else image).convert("RGB")
    return Image.composite(image, Image.new("RGB", image.size, "white"), alpha) if alpha else image


def _find_decoding_error(path: Path) -> str | None:
    try:
        open_image(path, draft=True, keep_bit_depth=True)
    except MissingDecoderError:
        raise  # the file itself is valid
    except Image.UnidentifiedImageError:
        return f"  {path}: not in a supported image format"
    except (*_DECODING_ERRORS, Image.DecompressionBombError) as error:
        return f"  {path}: {error}"
    return None


def check_image_files(paths: Iterable[Path]) -> None:
    """Raise one InputError that lists the files that cannot be decoded, if there are any."""
    unique_paths = dict.fromkeys(paths)
    errors = map_in_threads(_find_decoding_error, unique_paths, get_thread_count(), _PREFETCH_COUNT)
    if lines := [error for error in errors if error]:
        heading = f"{len(lines)} of the images cannot be read. Remove or replace them:"
        if (omitted_count := len(lines) - _MAX_REPORTED_FILE_COUNT) > 0:
            lines[_MAX_REPORTED_FILE_COUNT:] = [f"  and {omitted_count} more"]
        raise InputError("\n".join([heading, *lines]))
