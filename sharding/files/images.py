"""Image files to 8-bit RGB pixels, as a viewer shows them: upright, and laid on a ground where they are transparent."""

import hashlib
import io
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from sharding.dataset import ValueRange
from sharding.errors import InputError

Pixels = NDArray[np.uint8]
Stored = bytes | np.ndarray  # an image file, or values [height, width] or [height, width, channels]

FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")
GROUNDS = (255, 0, 128)  # for transparent images, in order of preference
FAINT, MOST_FAINT = 32, 0.05  # ink within so many levels of the ground is lost, and this share of it may be
MAX_PIXELS = 80_000_000
MAX_SIDE = 65_500  # JPEG's limit, and within FFCV's 16-bit sides
MAX_FILE_BYTES = 256 * 2**20
PNG_DEPTH_AT = 24  # the byte of the header that gives the bits a channel
REDUCED = {1: cv2.IMREAD_COLOR, **{factor: getattr(cv2, f"IMREAD_REDUCED_COLOR_{factor}") for factor in (2, 4, 8)}}

# Loaders work on many images at once. A pool inside OpenCV would only compete with them, and outlive them.
cv2.setNumThreads(0)


class BadImageError(InputError):
    """One image cannot be used. `cil pack --skip-bad` counts these instead of stopping."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"{self.name} {self.problem}. `cil pack --skip-bad` makes a copy of a dataset without its bad images."


class Header(NamedTuple):
    extension: str  # of the real format, whatever the file is called
    plain: bool  # upright, and grey or RGB: every decoder makes the same picture of it


def too_large(name: str) -> BadImageError:
    return BadImageError(name, f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB")


def read_file(path: str | os.PathLike[str]) -> bytes:
    try:
        with Path(path).open("rb", buffering=0) as file:
            if os.fstat(file.fileno()).st_size > MAX_FILE_BYTES:
                raise too_large(str(path))
            return file.readall()
    except OSError as error:
        raise BadImageError(str(path), f"cannot be read ({error.strerror})") from error


def has_image_header(path: Path) -> bool:
    with suppress(Exception), Image.open(path, formats=FORMATS):  # Pillow raises many types for other files
        return True
    return False


def image_hash(data: Stored) -> int:
    """64 bits that tell stored images apart: four bytes of the SHA-256, and then the CRC-32."""
    form, content = (b"", data) if isinstance(data, bytes) else (f"{data.dtype}{data.shape}".encode(), data.tobytes())
    return int.from_bytes(hashlib.sha256(form + content).digest()[:4]) << 32 | zlib.crc32(content)


def read_image(
    path: str | os.PathLike[str], value_range: ValueRange | None = None, drops_alpha: bool = False
) -> Pixels:
    """The picture in a file, uint8 [height, width, 3]."""
    return decode(read_file(path), str(path), value_range, drops_alpha)


def decode(data: Stored, name: str, value_range: ValueRange | None = None, drops_alpha: bool = False) -> Pixels:
    """The picture, uint8 [height, width, 3]. `name` is for the message if there is none."""
    if not isinstance(data, bytes):
        return _from_values(data, value_range, drops_alpha)
    if value_range and (values := deep_values(data)) is not None:
        return _from_values(values, value_range, drops_alpha)
    try:
        image = _open(data, name)
        if image.format in ("JPEG", "MPO") and _is_plain(image):
            return decode_plain(data, name)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip rather than scale
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            return _flattened(np.asarray(image.convert("RGBA")), drops_alpha)
        return np.array(image.convert("RGB"))
    except BadImageError:
        raise
    except Image.UnidentifiedImageError as error:
        raise BadImageError(name, f"is not an image ({', '.join(FORMATS)})") from error
    except Exception as error:  # Pillow's decoders raise many types for damaged files
        raise BadImageError(name, f"cannot be decoded ({error})") from error


def _flattened(rgba: Pixels, drops_alpha: bool) -> Pixels:
    """The picture on white, or on black or grey if white would hide its ink. An alpha of only zeros means nothing."""
    colours, alpha = rgba[..., :3], rgba[..., 3:]
    if drops_alpha or alpha.min() == 255 or not alpha.any():
        return np.ascontiguousarray(colours)
    ink, darkest, lightest = alpha[..., 0], colours.min(2), colours.max(2)
    lost = {own: ink[(darkest > own - FAINT) & (lightest < own + FAINT)].sum() / ink.sum() for own in GROUNDS}
    ground = min(GROUNDS, key=lambda own: max(lost[own], MOST_FAINT))
    share = alpha.astype(np.uint16)
    return ((colours * share + ground * (255 - share) + 127) // 255).astype(np.uint8)


def is_transparent(data: Stored) -> bool:
    """Whether `drops_alpha` changes the picture of an image that `decode` accepts."""
    with suppress(Image.UnidentifiedImageError, BadImageError):  # a TIFF that only OpenCV reads
        if isinstance(data, bytes):
            has_alpha = not data.startswith(b"\xff\xd8") and _open(data, "").has_transparency_data
        else:
            has_alpha = data.shape[2:] == (4,)
        return has_alpha and not np.array_equal(decode(data, ""), decode(data, "", drops_alpha=True))
    return False


def deep_values(data: Stored) -> np.ndarray | None:
    """The values of an image of more than 8 bits a channel. None for any other, and for a file that is no image."""
    if not isinstance(data, bytes):
        return None if data.dtype == np.uint8 else data
    with suppress(Exception):  # `decode` says what is wrong with it
        try:
            image = _open(data, "")
        except Image.UnidentifiedImageError:  # Pillow knows no TIFF of floats in colour
            return _deep_colours(data) if data.startswith(tuple(TiffImagePlugin.PREFIXES)) else None
        if image.mode.startswith(("I", "F")):
            return np.asarray(ImageOps.exif_transpose(image))
        if image.format == "PNG" and data[PNG_DEPTH_AT] > 8:
            return _deep_colours(data)
        if isinstance(image, TiffImagePlugin.TiffImageFile) and max(image.tag_v2[TiffImagePlugin.BITSPERSAMPLE]) > 8:
            return _deep_colours(data)
    return None


def _deep_colours(data: bytes) -> np.ndarray | None:
    """Pillow keeps only the high byte of each."""
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_ANYDEPTH | cv2.IMREAD_ANYCOLOR)
    if values is None or values.dtype == np.uint8:
        return None
    return values[..., 2::-1] if values.ndim == 3 else values


def usual_range(data: Stored, values: np.ndarray) -> ValueRange:
    """How `decode` reads deep values when it is given no range."""
    is_16_bit = values.dtype.kind in "iu" if isinstance(data, bytes) else values.dtype == np.uint16
    return (0, 65535) if is_16_bit else (0, 255)


def _from_values(values: np.ndarray, value_range: ValueRange | None, drops_alpha: bool) -> Pixels:
    if values.dtype != np.uint8:
        low, high = value_range or usual_range(values, values)
        levels = (np.nan_to_num(values.astype(np.float32), nan=low) - low) * (255 / (high - low))
        values = levels.clip(0, 255).round().astype(np.uint8)
    values = np.atleast_3d(values)
    # A fourth channel may be another band of light. It is alpha where the other three show nothing.
    if values.shape[2] == 4 and (values[..., :3] == values[0, 0, :3]).all():
        return _flattened(values, drops_alpha)
    return np.ascontiguousarray(values[..., :3] if values.shape[2] >= 3 else values[..., :1].repeat(3, axis=2))


def decode_plain(data: bytes, name: str, factor: int = 1) -> Pixels:
    """`decode` for a JPEG that is known to be plain and within the limits, at 1/`factor` of its size, rounded up."""
    pixels = cv2.imdecode(np.frombuffer(data, np.uint8), REDUCED[factor] | cv2.IMREAD_IGNORE_ORIENTATION)
    if pixels is None:
        raise BadImageError(name, "cannot be decoded (it is damaged or cut short)")
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, dst=pixels), np.uint8)


def is_plain_jpeg(data: bytes) -> bool:
    """Whether `decode_plain` may have it."""
    with suppress(Exception):  # `decode` says what is wrong with it
        return data.startswith(b"\xff\xd8") and header(data, "").plain
    return False


def header(data: bytes, name: str) -> Header:
    """Of a file that `decode` accepts."""
    image = _open(data, name)
    is_jpeg = image.format in ("JPEG", "MPO")
    return Header("jpg" if is_jpeg else str(image.format).lower(), is_jpeg and _is_plain(image))


def encode(pixels: Pixels, quality: int | None = None) -> bytes:
    """A JPEG of that quality, or else a PNG."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG" if quality is None else "JPEG", quality=quality)
    return file.getvalue()


def _open(data: bytes, name: str) -> Image.Image:
    image = Image.open(io.BytesIO(data), formats=FORMATS)
    if image.width * image.height > MAX_PIXELS or max(image.size) > MAX_SIDE:
        limit = f"{MAX_PIXELS // 10**6} megapixels and {MAX_SIDE:,} a side"
        raise BadImageError(name, f"is {image.width} × {image.height} pixels, over the limit of {limit}")
    return image


def _is_plain(image: Image.Image) -> bool:
    return image.mode in ("RGB", "L") and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
