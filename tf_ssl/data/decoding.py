"""Reads one image as upright 8-bit RGB."""

from pathlib import Path

import numpy as np
import pillow_heif
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngImageFile

pillow_heif.register_heif_opener()

# Told apart by content, not by extension. Pillow knows more, but some start other programs.
FORMATS = ("JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "PPM")
# Of a longer image only the middle is kept.
LONGEST_ASPECT = 2

Encoded = Path | np.ndarray


class UnreadableImage(Exception):
    """The message is the reason, without the path."""


def has_image_suffix(name: str) -> bool:
    return Image.registered_extensions().get(Path(name).suffix.lower()) in FORMATS


def read_image(source: Encoded, side: int | None = None) -> np.ndarray:
    """Returns uint8 [H, W, 3], with its shorter side brought to `side` if that is given."""
    try:
        with _open(source) as image:
            if side:
                image.draft(None, (4 * side, 4 * side))  # large JPEGs decode faster at 1/2 to 1/8
            _scale_transparent_gray(image)
            upright = ImageOps.exif_transpose(image)
            is_deep_pgm = image.format == "PPM" and image.mode == "I"  # Pillow widens its 16 bits
            rgb = _to_rgb(upright.convert("I;16") if is_deep_pgm else upright)
            return np.asarray(_resize(rgb, side) if side else rgb)
    except Image.UnidentifiedImageError:
        raise UnreadableImage("not an image, or in a format that is not supported") from None
    except Exception as error:  # decoders raise all kinds on damaged files
        raise UnreadableImage(getattr(error, "strerror", None) or str(error)) from error


def _open(source: Encoded) -> Image.Image:
    if isinstance(source, Path):
        return Image.open(source, formats=FORMATS)
    return Image.fromarray(source[..., 0] if source.shape[2:] == (1,) else source)


def _scale_transparent_gray(image: Image.Image) -> None:
    """Pillow stretches 2- and 4-bit PNG grays to 8 bits, but not the one marked as clear."""
    if isinstance(image, PngImageFile) and image.mode == "L" and "transparency" in image.info:
        image.info["transparency"] *= {"L;2": 85, "L;4": 17}.get(str(image.tile[0].args), 1)


def _to_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("F", "I"):
        raise ValueError("32-bit pixels have no fixed range; save it with 8 or 16 bits")
    if image.mode.startswith("I;16"):  # Pillow's own conversion clips these to white
        values = np.asarray(image)
        gray = np.where(values == image.info.get("transparency"), 255, values >> 8)
        image = Image.fromarray(gray.astype(np.uint8))
    if image.has_transparency_data:  # on white, black ink on a clear background stays visible
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _resize(image: Image.Image, side: int) -> Image.Image:
    """Scales about the centre, so that the middle square of the result is that of `image`."""
    short = min(image.size)
    width, height = (
        side + 2 * int(side * (min(length / short, LONGEST_ASPECT) - 1) / 2)
        for length in image.size
    )
    left = max(image.width - width * short / side, 0) / 2
    top = max(image.height - height * short / side, 0) / 2
    box = (left, top, image.width - left, image.height - top)
    return image.resize((width, height), Image.Resampling.BICUBIC, box)
