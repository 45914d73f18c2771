"""HEIF, very large images, and the decoding options that are chosen for a whole dataset."""

import io
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from mmengine import ConfigDict
from mmpretrain.apis import ImageClassificationInferencer
from mmpretrain.datasets.transforms import PackInputs
from PIL import Image, ImageOps

from fgreg_plugin import load
from fgreg_plugin.checkpoints.config_sanitizer import sanitize_pipeline_config
from fgreg_plugin.datasets import choose_load_transform, decode_image, list_images, read_image
from fgreg_plugin.errors import ConfigError, DataError
from fgreg_plugin.evaluation.explanations.explained_model import ExplainedModel, explain_files
from fgreg_plugin.images import headers

from ..inference.helpers import PIPELINE, save_untrained
from .test_decoding import LONG_TEXT, ORIENTATION, make_png_chunk, run_transform

# Six colored blocks of 64 px, which survive lossy compression and show every rotation and flip.
COLORS = np.uint8([[(250, 0, 0), (0, 250, 0), (0, 0, 250)], [(0, 0, 0), (250,) * 3, (120,) * 3]])
BLOCKS = COLORS.repeat(64, 0).repeat(64, 1)
RAMP = np.arange(4096, dtype=np.uint16).reshape(64, 64)


def make_exif(orientation):
    exif = Image.Exif()
    exif[ORIENTATION] = orientation
    return exif


def save_blocks(path, orientation=1, **options):
    """Save `BLOCKS` with an orientation, and return the pixels that a viewer shows."""
    pil_image = Image.fromarray(BLOCKS)
    pil_image.info['exif'] = make_exif(orientation).tobytes()
    if path.suffix.lower() in ('.heic', '.hif'):
        pillow_heif = pytest.importorskip('pillow_heif')
        heif_file = pillow_heif.from_bytes('RGB', pil_image.size, pil_image.tobytes())
        heif_file.save(path, exif=pil_image.info['exif'], enc_params={'preset': 'ultrafast'})
    else:
        pil_image.save(path, exif=pil_image.info['exif'], **options)
    return np.asarray(ImageOps.exif_transpose(pil_image))


def assert_similar(actual, expected):
    assert actual.shape == expected.shape
    assert np.abs(actual.astype(int) - expected).mean() < 6


def decode_from_all_sources(path, loader):
    """Return the RGB pixels, and assert that every way to decode the file gives the same."""
    expected = run_transform(path, **{k: v for k, v in loader.items() if k != 'type'})['img']
    for source in (path, path.read_bytes(), Image.open(path)):
        np.testing.assert_array_equal(decode_image(source, loader), expected)
    inferencer = SimpleNamespace(
        config=ConfigDict(test_dataloader={'dataset': {'pipeline': [loader]}}),
        pipeline=PackInputs(),
        _get_chunk_data=lambda items, _: [list(items)],
    )
    (batch,) = ImageClassificationInferencer.preprocess(inferencer, [str(path)])
    np.testing.assert_array_equal(batch['inputs'][0].permute(1, 2, 0), expected)
    assert sanitize_pipeline_config([loader]) == [loader]
    return expected[..., ::-1]


def write_arrays(directory, arrays, suffix='png'):
    paths = [directory / f'{index}.{suffix}' for index in range(len(arrays))]
    for path, array in zip(paths, arrays):
        cv2.imwrite(path, array)
    return paths


@pytest.mark.parametrize('orientation', range(1, 9))
def test_heif_is_upright(tmp_path, orientation):
    expected = save_blocks(path := tmp_path / 'IMG_1.HEIC', orientation)
    assert list_images(tmp_path) == ([str(path)], [])
    assert_similar(read_image(path), expected)
    np.testing.assert_array_equal(run_transform(path)['img'][..., ::-1], read_image(path))


def test_heif_is_detected_by_content_and_rejected_if_truncated(tmp_path):
    expected = save_blocks(path := tmp_path / 'a.heic')
    assert_similar(read_image(path := path.rename(tmp_path / 'a.jpg')), expected)
    for length in (20, -100):  # in the header, and in the pixels
        with pytest.raises(DataError, match='cannot be decoded'):
            decode_image(path.read_bytes()[:length])


def test_avif_is_not_passed_to_the_heif_decoder(tmp_path):
    expected = save_blocks(path := tmp_path / 'a.avif', 6)
    assert_similar(read_image(path), expected)


@pytest.mark.parametrize('suffix', ['jpg', 'png', 'heic'])
@pytest.mark.parametrize('orientation', [1, 6])
def test_min_side_halves_every_format_alike(tmp_path, suffix, orientation):
    options = {'subsampling': 0} if suffix == 'jpg' else {}
    expected = save_blocks(path := tmp_path / f'a.{suffix}', orientation, **options)
    for min_side, factor in {500: 1, 65: 1, 64: 2, 20: 4, 16: 8, 8: 16}.items():
        assert_similar(read_image(path, min_side=min_side), expected[::factor, ::factor])


@pytest.mark.parametrize(
    ('suffix', 'orientation', 'options', 'trailer'),
    [
        ('jpg', 1, {}, b''),
        ('jpg', 6, {}, b''),
        ('jpg', 1, {'progressive': True}, b'a video'),
        ('heic', 6, {}, b''),
    ],
)
def test_oversized_image_is_reduced(tmp_path, monkeypatch, suffix, orientation, options, trailer):
    expected = save_blocks(path := tmp_path / f'a.{suffix}', orientation, **options)
    path.write_bytes(path.read_bytes() + trailer)
    monkeypatch.setattr(headers, 'MAX_PIXELS', 10_000)
    monkeypatch.setattr(Image, 'MAX_IMAGE_PIXELS', 5_000)
    assert_similar(read_image(path), expected[::4, ::4])
    assert run_transform(path, min_side=1024)['img'].shape == expected[::4, ::4].shape
    assert Image.MAX_IMAGE_PIXELS == 5_000
    if suffix == 'jpg':  # a config without our options gets MMCV's size
        assert run_transform(path)['img'].shape == expected.shape
    monkeypatch.setattr(headers, 'MAX_REDUCIBLE_PIXELS', 20_000)
    with pytest.raises(DataError, match='more than 20,000 pixels'):
        run_transform(path, min_side=1024)


def test_200_megapixel_jpeg_is_decoded_at_a_quarter_of_its_sides():
    Image.new('L', (16320, 12240), 90).save(buffer := io.BytesIO(), 'JPEG')
    pixels = decode_image(buffer.getvalue())
    assert pixels.shape == (3060, 4080, 3) and pixels.min() == pixels.max() == 90


@pytest.mark.parametrize(
    ('suffix', 'channel_count'),
    [('png', 1), ('png', 3), ('png', 4), ('tiff', 1), ('tiff', 3), ('pgm', 1), ('ppm', 3)],
)
def test_12_bit_range_is_shared_by_the_dataset(tmp_path, suffix, channel_count):
    bright = np.dstack([RAMP, RAMP // 2, RAMP.T, np.full_like(RAMP, 65535)][:channel_count])
    dark = bright.copy()
    dark[..., :3] //= 8
    paths = write_arrays(tmp_path, [bright, dark], suffix)
    loader = choose_load_transform(paths)
    assert loader == {'type': 'LoadImageFromFile', 'min_side': 1024, 'value_range': (0, 4095)}
    for path, samples in zip(paths, (bright, dark)):
        expected = np.broadcast_to((samples[..., 2::-1] / 4095 * 255).round(), (64, 64, 3))
        np.testing.assert_array_equal(decode_from_all_sources(path, loader), expected)
    assert read_image(paths[0]).max() <= 16  # without the option, as in older checkpoints


@pytest.mark.parametrize('channel_count', [1, 3])
@pytest.mark.parametrize('offset', [33, -12], ids=['before pixels', 'after pixels'])
def test_deep_png_is_upright_despite_oversized_metadata(tmp_path, channel_count, offset):
    (path,) = write_arrays(tmp_path, [np.dstack([RAMP[32:]] * channel_count)])
    loader, content = choose_load_transform([path]), path.read_bytes()
    expected = np.rot90(read_image(path, loader), -1)
    for extra_chunk in (b'', LONG_TEXT):
        metadata = extra_chunk + make_png_chunk(b'eXIf', make_exif(6).tobytes()[6:])
        path.write_bytes(content[:offset] + metadata + content[offset:])
        assert choose_load_transform([path]) == loader
        np.testing.assert_array_equal(read_image(path, loader), expected)


def add_hot_pixel(samples):
    samples = np.tile(samples, (2, 2))
    samples[5, 5] = 65535
    return samples


@pytest.mark.parametrize(
    ('arrays', 'expected'),
    [
        ([RAMP // 4], (0, 1023)),
        ([RAMP // 20], (0, 255)),
        ([RAMP * 0], (0, 255)),
        ([RAMP, RAMP * 16], (0, 65535)),
        ([add_hot_pixel(RAMP)], (0, 4095)),
        ([RAMP[::8, ::8]] * 120 + [RAMP * 16], (0, 4095)),
        ([RAMP // 8 + 29000, RAMP // 8 + 29289], (28799, 30001)),
        ([BLOCKS], None),
    ],
    ids=['10 bits', '8 bits', 'black', '16 bits', 'hot pixel', 'stray file', 'thermal', 'uint8'],
)
def test_value_range_fits_the_data(tmp_path, arrays, expected):
    assert choose_load_transform(write_arrays(tmp_path, arrays)).get('value_range') == expected


def test_value_range_clips_deep_images_and_keeps_8_bit_images(tmp_path):
    deep_path, path = write_arrays(tmp_path, [np.uint16([[50, 150, 9000]]), BLOCKS])
    assert read_image(deep_path, {'value_range': [100, 355]})[0, :, 0].tolist() == [0, 50, 255]
    np.testing.assert_array_equal(decode_image(path, {'value_range': [100, 355]}), BLOCKS)


def draw_shape(level, hidden_level):
    pixels = np.full((16, 16, 4), (hidden_level,) * 3 + (0,), np.uint8)
    pixels[4:12, 4:12] = (level, level, level, 255)
    return pixels


@pytest.mark.parametrize(
    ('levels', 'expected'),
    [
        ([0], None),
        ([255], (128, 128, 128)),
        ([0] * 20 + [250], (128, 128, 128)),
        ([255, 128], (0, 0, 0)),
        ([255, 128, 0], (255, 0, 255)),
    ],
)
def test_background_leaves_every_shape_visible(tmp_path, levels, expected):
    paths = write_arrays(tmp_path, [draw_shape(level, level) for level in levels])
    loader = choose_load_transform(paths)
    assert loader.get('background') == expected
    for path, level in zip(paths, levels):
        pixels = decode_from_all_sources(path, loader)
        assert (pixels[8, 8] == level).all() and tuple(pixels[0, 0]) == (expected or (255,) * 3)


@pytest.mark.parametrize('suffix', ['png', 'gif', 'webp', 'tiff'])
def test_white_shape_is_found_in_every_transparent_format(tmp_path, suffix):
    Image.fromarray(draw_shape(255, 0)).save(path := tmp_path / f'a.{suffix}', lossless=True)
    assert choose_load_transform([path])['background'] == (128, 128, 128)


def test_opaque_and_unreadable_files_keep_the_defaults(tmp_path):
    paths = write_arrays(tmp_path, [np.full((8, 8, 4), 255, np.uint8), RAMP, BLOCKS, BLOCKS])
    paths[1].write_bytes(paths[1].read_bytes()[:100])
    paths[2].write_bytes(b'')
    for subset in ([], [*paths, tmp_path, tmp_path / 'missing.png']):
        assert choose_load_transform(subset, 300) == {'type': 'LoadImageFromFile', 'min_side': 300}


@pytest.mark.parametrize(
    'options',
    [
        {'value_range': 4095},
        {'value_range': (9, 9)},
        {'value_range': (0, 1.0)},
        {'background': 'white'},
        {'background': (0, 0, 256)},
        {'min_side': 0},
        {'min_side': 9, 'color_type': 'unchanged'},
    ],
    ids=str,
)
def test_invalid_option_is_rejected_by_name(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        run_transform('unused.png', **options)


@pytest.mark.parametrize(
    ('samples', 'equivalent'),
    [
        (RAMP, (RAMP / 4095 * 255).round()),
        (draw_shape(255, 255), np.where(draw_shape(255, 255)[..., 3], 255, 128)),
    ],
    ids=['12 bits', 'transparent'],
)
def test_checkpoint_predicts_and_explains_with_its_loader(tmp_path, samples, equivalent):
    path, equivalent_path = write_arrays(tmp_path, [samples, equivalent.astype(np.uint8)])
    save_untrained(tmp_path / 'a.pth', pipeline=[choose_load_transform([path]), *PIPELINE[1:]])
    model = load(tmp_path / 'a.pth')
    assert torch.equal(model.preprocessing(path), model.preprocessing(equivalent_path))
    labels = {ExplainedModel('a', model): None}
    actual, expected = explain_files(labels, [str(path), str(equivalent_path)], None)
    np.testing.assert_array_equal(actual.image, expected.image)
    assert torch.equal(*(file.explanations[0].explanation.logits for file in (actual, expected)))
