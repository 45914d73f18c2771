"""Opens an encoded image without decoding it: its format, size limit and metadata."""

import io
import re
import threading
from contextlib import suppress
from typing import BinaryIO

from PIL import ExifTags, Image, JpegImagePlugin

MAX_PIXELS = 80_000_000
MAX_REDUCIBLE_PIXELS = 250_000_000  # for JPEG and HEIF, which phones write above MAX_PIXELS
JPEG_SIGNATURE = b'\xff\xd8\xff'
# An allowlist, because Pillow passes some other formats to programs such as Ghostscript.
FORMATS = ('JPEG', 'PNG', 'WEBP', 'TIFF', 'BMP', 'GIF', 'PPM', 'AVIF', 'JPEG2000', 'HEIF')
FORMAT_OF_SUFFIX = {
    suffix: name for suffix, name in Image.registered_extensions().items() if name in FORMATS
} | dict.fromkeys(('.heic', '.heif', '.hif'), 'HEIF')
_PNG_PIXEL_CHUNKS = (b'IHDR', b'PLTE', b'tRNS', b'IDAT', b'IEND')
_pixel_limit_lock = threading.Lock()


def _is_heif(header: bytes) -> bool:
    """Detect an ISO media file whose `ftyp` box has no AVIF brand. Pillow reads AVIF itself."""
    return header[4:8] == b'ftyp' and b'avi' not in header[: int.from_bytes(header[:4])]


def get_pixel_limit(header: bytes) -> int:
    """Return the largest accepted pixel count of a file that starts with `header`."""
    is_reducible = header.startswith(JPEG_SIGNATURE) or _is_heif(header)
    return MAX_REDUCIBLE_PIXELS if is_reducible else MAX_PIXELS


def is_oversized(pil_image: Image.Image) -> bool:
    """Return whether an image is too large to decode at its full scale."""
    return pil_image.width * pil_image.height > MAX_PIXELS


def read_header(file: BinaryIO) -> Image.Image:
    """Return a Pillow image whose pixels are not decoded yet, after checking its size."""
    header = file.read(64)
    file.seek(0)
    pil_image: Image.Image
    if header.startswith(JPEG_SIGNATURE):
        # Pillow's only limit on the size is global, and 200 megapixels exceed it. Ours follows.
        with _pixel_limit_lock:
            pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, 2**32
            try:
                pil_image = JpegImagePlugin.JpegImageFile(file)
            finally:
                Image.MAX_IMAGE_PIXELS = pillow_limit
    elif _is_heif(header):
        from pillow_heif import HeifImageFile  # loads the codec libraries, so only on demand

        pil_image = HeifImageFile(file)
    else:
        pil_image = Image.open(file, formats=[name for name in FORMATS if name in Image.OPEN])
    if pil_image.width * pil_image.height > get_pixel_limit(header):
        raise Image.DecompressionBombError
    return pil_image


def open_image(content: bytes) -> tuple[Image.Image, bytes]:
    """Return a Pillow image and its encoded bytes, without any metadata that Pillow rejects."""
    with suppress(Exception):
        pil_image = read_header(io.BytesIO(content))
        if pil_image.format == 'PNG':  # `load` parses the metadata after the pixels
            (read_header(io.BytesIO(content)) if is_deep_color(pil_image) else pil_image).load()
        return pil_image, content
    content, exif = strip_metadata(content)
    pil_image = read_header(io.BytesIO(content))
    if exif:
        pil_image.info['exif'] = exif
    return pil_image, content


def get_bit_depth(pil_image: Image.Image) -> int:
    return getattr(pil_image, 'tag_v2', {}).get(ExifTags.Base.BitsPerSample, (16,))[0]


def is_deep_color(pil_image: Image.Image) -> bool:
    """Detect a file that is not decoded yet, and whose samples Pillow would cut to 8 bits."""
    if pil_image.mode not in ('RGB', 'RGBA') or not (tiles := getattr(pil_image, 'tile', None)):
        return False
    if pil_image.format == 'TIFF':
        return get_bit_depth(pil_image) > 8
    return pil_image.format in ('PNG', 'PPM') and bool(re.search(';16|65535', str(tiles[0].args)))


def strip_metadata(content: bytes) -> tuple[bytes, bytes]:
    """Return a PNG or JPEG without its metadata, and its EXIF block. Other formats are kept."""
    is_png = content.startswith(b'\x89PNG')
    offset = 8 if is_png else 2
    parts, exif = [content[:offset]], b''
    while is_png and offset < len(content):
        chunk = content[offset : offset + 12 + int.from_bytes(content[offset : offset + 4])]
        if chunk[4:8] in _PNG_PIXEL_CHUNKS:
            parts.append(chunk)
        elif chunk[4:8] == b'eXIf':
            exif = chunk[8:-4]
        offset += len(chunk)
    while content.startswith(b'\xff\xd8') and content[offset : offset + 2] >= b'\xff\xe0':
        segment = content[offset : offset + 2 + int.from_bytes(content[offset + 2 : offset + 4])]
        if segment.startswith(b'Adobe', 4) and len(segment) >= 16:  # it names the color space
            parts.append(segment)
        elif segment.startswith(b'Exif', 4):
            exif = segment[4:]
        offset += len(segment)
    return b''.join([*parts, content[offset:]]), exif


def is_oversized_jpeg(content: bytes) -> bool:
    # An 8x8 block takes at least one bit, so the header of a smaller file need not be parsed.
    if content.startswith(JPEG_SIGNATURE) and len(content) > MAX_PIXELS // 512:
        with suppress(Exception):
            return is_oversized(open_image(content)[0])
    return False
