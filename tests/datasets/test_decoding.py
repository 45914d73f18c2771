import io
import struct
import zlib

import cv2
import mmcv
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mmpretrain.apis import image_classification
from mmpretrain.registry import TRANSFORMS
from PIL import Image, ImageOps

from fgreg_plugin.datasets import read_image
from fgreg_plugin.errors import DataError, MissingFileError
from fgreg_plugin.images.decoding import decode_bgr
from fgreg_plugin.images.pixels import convert_to_rgb

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 10, 3), np.uint8)
ORIENTATION = 0x0112


def run_transform(path, **options):
    return TRANSFORMS.build(dict(type='LoadImageFromFile', **options))({'img_path': str(path)})


def decode_with_all_loaders(path):
    """Return the RGB pixels, and assert that the transform and the inferencer give the same."""
    pixels = read_image(path)
    assert pixels.dtype == np.uint8 and pixels.flags.writeable
    np.testing.assert_array_equal(run_transform(path)['img'][..., ::-1], pixels)
    np.testing.assert_array_equal(image_classification.imread(str(path))[..., ::-1], pixels)
    return pixels


@pytest.mark.parametrize('mode', ['RGB', 'L'])
@pytest.mark.parametrize('trailer', [b'', b'a phone appends its video here'])
def test_jpeg_pixels_equal_mmcv(tmp_path, mode, trailer):
    path = tmp_path / 'a.jpg'
    Image.fromarray(PIXELS).convert(mode).save(path)
    path.write_bytes(path.read_bytes() + trailer)
    np.testing.assert_array_equal(
        decode_with_all_loaders(path), mmcv.imread(path, channel_order='rgb')
    )


@pytest.mark.parametrize('format', ['PNG', 'WEBP', 'TIFF', 'BMP'])
def test_content_determines_format(tmp_path, format):
    Image.fromarray(PIXELS).save(tmp_path / 'a.jpg', format, lossless=True)
    np.testing.assert_array_equal(decode_with_all_loaders(tmp_path / 'a.jpg'), PIXELS)


@pytest.mark.parametrize(
    ('mode', 'color', 'suffix', 'expected'),
    [
        ('L', 70, 'png', (70, 70, 70)),
        ('1', 1, 'png', (255, 255, 255)),
        ('P', (200, 10, 30), 'png', (200, 10, 30)),
        ('P', (200, 10, 30), 'gif', (200, 10, 30)),
        ('RGBA', (200, 10, 30, 255), 'png', (200, 10, 30)),
        ('RGBA', (200, 10, 30, 0), 'png', (255, 255, 255)),
        ('LA', (0, 51), 'png', (204, 204, 204)),
        ('CMYK', (255, 0, 0, 0), 'jpg', (0, 255, 255)),
        ('CMYK', (0, 255, 0, 0), 'tiff', (255, 0, 255)),
    ],
)
def test_modes_convert_to_rgb_on_white(tmp_path, mode, color, suffix, expected):
    Image.new(mode, (8, 4), color).save(path := tmp_path / f'a.{suffix}')
    np.testing.assert_array_equal(
        decode_with_all_loaders(path), np.broadcast_to(expected, (4, 8, 3))
    )


def test_transparent_palette_entry_becomes_white(tmp_path):
    Image.new('P', (2, 2), (9, 9, 9)).save(tmp_path / 'a.png', transparency=0)
    assert (decode_with_all_loaders(tmp_path / 'a.png') == 255).all()


@pytest.mark.parametrize(
    ('suffix', 'channels'), [('png', 1), ('png', 3), ('tiff', 1), ('tiff', 3), ('pgm', 1)]
)
def test_16_bits_are_scaled_by_depth(tmp_path, suffix, channels):
    levels = np.array([[0, 4000, 65535]], np.uint16)[..., None].repeat(channels, 2)
    cv2.imwrite(str(path := tmp_path / f'a.{suffix}'), levels)
    assert decode_with_all_loaders(path).tolist() == [[[0] * 3, [15] * 3, [255] * 3]]


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'webp', 'tiff'])
@pytest.mark.parametrize('orientation', range(1, 9))
def test_exif_orientation_is_applied_once(tmp_path, suffix, orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    Image.fromarray(PIXELS).save(path := tmp_path / f'a.{suffix}', exif=exif)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(path)))
    assert expected.shape == ((6, 10, 3) if orientation < 5 else (10, 6, 3))
    np.testing.assert_array_equal(decode_with_all_loaders(path), expected)


@pytest.mark.parametrize(
    ('mode', 'suffix'), [('RGB', 'jpg'), ('RGB', 'tiff'), ('RGBA', 'png'), ('I;16', 'png')]
)
def test_convert_to_rgb_equals_read_image_and_keeps_its_argument(tmp_path, mode, suffix):
    exif = Image.Exif()
    exif[ORIENTATION] = 6
    content = np.random.default_rng(0).bytes(240)
    Image.frombytes(mode, (10, 6), content).save(path := tmp_path / f'a.{suffix}', exif=exif)
    pil_image, untouched = Image.open(path), Image.open(path)
    for _ in range(2):
        np.testing.assert_array_equal(convert_to_rgb(pil_image), read_image(path))
    untouched.load()
    assert pil_image == untouched and pil_image.getexif() == untouched.getexif()


def make_png_chunk(chunk_type, data=b''):
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack('>I', len(data)) + chunk_type + data + struct.pack('>I', checksum)


def make_png_header(width, height):
    header = make_png_chunk(b'IHDR', struct.pack('>IIBBBBB', width, height, 8, 0, 0, 0, 0))
    return b'\x89PNG\r\n\x1a\n' + header + make_png_chunk(b'IDAT')


def make_jpeg_segment(marker, data):
    return struct.pack('>BBH', 0xFF, marker, len(data) + 2) + data


def make_exif(resolution):
    """Return a block with orientation 6, and the string `resolution` where a fraction belongs."""
    tags = struct.pack('<HHII', ORIENTATION, 3, 1, 6)
    tags += struct.pack('<HHI4s', 282, 2, len(resolution) + 1, resolution)
    tags += struct.pack('<HHII', 296, 3, 1, 2)
    return b'II*\0' + struct.pack('<IH', 8, 3) + tags + bytes(4)


def encode_image(pixels, format):
    Image.fromarray(pixels).save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


OVERSIZED = zlib.compress(bytes(2**21))
LONG_TEXT = make_png_chunk(b'zTXt', b'Comment\0\0' + OVERSIZED)
PNG_METADATA = {
    'invalid EXIF': (make_png_chunk(b'eXIf', b'not a TIFF header'), 0),
    'mistyped tag': (make_png_chunk(b'eXIf', make_exif(b'72')), -1),
    'long text': (LONG_TEXT, 0),
    'long text and EXIF': (LONG_TEXT + make_png_chunk(b'eXIf', make_exif(b'72')), -1),
    'large profile': (make_png_chunk(b'iCCP', b'name\0\0' + OVERSIZED), 0),
    'short resolution': (make_png_chunk(b'pHYs', b'\0'), 0),
    'wrong checksum': (make_png_chunk(b'tEXt', b'a\0b')[:-4] + bytes(4), 0),
}
JPEG_METADATA = {
    'invalid EXIF': (make_jpeg_segment(0xE1, b'Exif\0\0not a TIFF header'), 0),
    'mistyped tag': (make_jpeg_segment(0xE1, b'Exif\0\0' + make_exif(b'72')), -1),
    'empty tag': (make_jpeg_segment(0xE1, b'Exif\0\0' + make_exif(b'')), -1),
    'short profile': (make_jpeg_segment(0xE2, b'ICC_PROFILE\0'), 0),
    'short JFIF': (make_jpeg_segment(0xE0, b'JFIF'), 0),
    'short Adobe': (make_jpeg_segment(0xEE, b'Adobe'), 0),
}


@pytest.mark.parametrize('offset', [33, -12], ids=['before pixels', 'after pixels'])
@pytest.mark.parametrize('case', PNG_METADATA)
def test_png_metadata_does_not_affect_pixels(tmp_path, case, offset):
    metadata, rotation_count = PNG_METADATA[case]
    content = encode_image(np.dstack([PIXELS, PIXELS[..., 0]]), 'PNG')  # with transparency
    (path := tmp_path / 'a.png').write_bytes(content[:offset] + metadata + content[offset:])
    expected = np.rot90(decode_bgr(content, 'clean')[..., ::-1], rotation_count)
    np.testing.assert_array_equal(decode_with_all_loaders(path), expected)


@pytest.mark.parametrize('case', JPEG_METADATA)
def test_jpeg_metadata_does_not_affect_pixels(tmp_path, case):
    metadata, rotation_count = JPEG_METADATA[case]
    content = encode_image(PIXELS, 'JPEG')
    (path := tmp_path / 'a.jpg').write_bytes(content[:2] + metadata + content[2:])
    expected = np.rot90(mmcv.imfrombytes(content, channel_order='rgb'), rotation_count)
    np.testing.assert_array_equal(decode_with_all_loaders(path), expected)


@pytest.mark.parametrize(
    ('suffix', 'backend'),
    [('tga', 'pillow'), ('pcx', 'pillow'), ('hdr', 'cv2'), ('ras', 'cv2'), ('pam', 'cv2')],
)
def test_transform_reads_other_formats_as_mmcv(tmp_path, suffix, backend):
    path = tmp_path / f'a.{suffix}'
    Image.fromarray(PIXELS).save(path) if backend == 'pillow' else cv2.imwrite(path, PIXELS)
    expected = mmcv.imread(path, backend=backend)
    assert expected.shape == PIXELS.shape
    np.testing.assert_array_equal(run_transform(path, imdecode_backend=backend)['img'], expected)


def test_pixel_limit_does_not_apply_to_transform(tmp_path, monkeypatch):
    monkeypatch.setattr('fgreg_plugin.images.headers.MAX_PIXELS', 10)
    cv2.imwrite(path := tmp_path / 'a.png', PIXELS)
    with pytest.raises(DataError, match='more than 10 pixels'):
        read_image(path)
    np.testing.assert_array_equal(run_transform(path)['img'], PIXELS)


def test_missing_image_raises_file_not_found_error(tmp_path):
    for reader in (read_image, run_transform, image_classification.imread):
        with pytest.raises(FileNotFoundError) as raised:
            reader(tmp_path / 'missing.jpg')
        assert raised.type is MissingFileError


JPEG = cv2.imencode('.jpg', PIXELS.repeat(9, 0))[1].tobytes()


@pytest.mark.parametrize(
    ('content', 'cause'),
    [
        (b'', 'is empty'),
        (b'<html>404</html>', 'is damaged'),
        (JPEG[:-40], 'truncated'),
        (make_png_header(9000, 9000), 'more than 80,000,000 pixels'),
        (make_png_header(90000, 90000), 'more than 80,000,000 pixels'),
        (cv2.imencode('.tiff', np.ones((2, 2), np.float32))[1].tobytes(), 'floating-point'),
        (None, 'No such file'),
    ],
    ids=lambda value: value if isinstance(value, str) else '',
)
def test_error_names_file_and_cause(tmp_path, content, cause):
    path = tmp_path / 'bad.jpg'
    if content is not None:
        path.write_bytes(content)
    for reader in (read_image, run_transform):
        with pytest.raises(DataError, match=rf'bad\.jpg .*{cause}'):
            reader(path)
    assert run_transform(path, ignore_empty=True) is None


@given(st.integers(0, len(JPEG) - 3))
def test_truncated_jpeg_is_rejected(length):
    with pytest.raises(DataError):
        decode_bgr(JPEG[:length], 'truncated.jpg')


def test_transform_honors_mmcv_options(tmp_path):
    cv2.imwrite(str(path := tmp_path / 'a.png'), np.full((2, 3), 4000, np.uint16))
    gray = run_transform(
        path, color_type='grayscale', to_float32=True, backend_args={'backend': 'local'}
    )
    assert gray['img'].dtype == np.float32 and gray['img'].tolist() == [[15] * 3] * 2
    assert gray['img_shape'] == gray['ori_shape'] == (2, 3)
    assert run_transform(path, color_type='unchanged')['img'].max() == 4000
