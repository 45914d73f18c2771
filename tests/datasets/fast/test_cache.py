import os
import pickle
import shutil
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from mmengine.logging import MMLogger
from mmengine.runner import Runner
from PIL import Image

from fgreg_plugin import clear_cache
from fgreg_plugin.cli import main
from fgreg_plugin.datasets.fast import BatchLoader
from fgreg_plugin.datasets.fast.cache import CacheDirectory, NotCacheableError, PackedImages
from fgreg_plugin.errors import DataError
from fgreg_plugin.files import write_atomically

LOAD, PACK = dict(type='LoadImageFromFile'), dict(type='PackInputs')
RESIZE = dict(type='Resize', scale=(24, 20))
CPU = torch.device('cpu')


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv('FGREG_CACHE_DIR', str(tmp_path / 'cache'))
    return tmp_path / 'cache'


def build_loaders(root, *transforms, cache_gb=1, wrap=lambda dataset: dataset, stage='train'):
    dataset = dict(type='CUBBirds', data_root=str(root), pipeline=[LOAD, *transforms, PACK])
    sampler = dict(type='DefaultSampler', shuffle=True)
    upstream = Runner.build_dataloader(
        dict(dataset=wrap(dataset), sampler=sampler, batch_size=3), 0
    )
    return upstream, BatchLoader(upstream, CPU, cache_gb, stage)


def assert_same_batches(upstream, fast):
    for expected_batch, batch in zip(upstream, fast, strict=True):
        for image, expected in zip(batch['inputs'], expected_batch['inputs'], strict=True):
            assert torch.equal(image, expected)
        for sample, expected in zip(
            batch['data_samples'], expected_batch['data_samples'], strict=True
        ):
            for key in ('gt_label', 'img_path', 'sample_idx'):
                assert sample.get(key) == expected.get(key)


def list_cache_files(cache_directory):
    return sorted(cache_directory.glob('*.fgreg-images'))


def repeat_dataset(dataset):
    return dict(type='RepeatDataset', dataset=dataset, times=2)


@pytest.mark.parametrize(
    ('transforms', 'options', 'summary'),
    [
        ([RESIZE, dict(type='CenterCrop', crop_size=16)], {}, 'after LoadImageFromFile, Resize, C'),
        ([RESIZE, dict(type='RandomFlip', prob=1.0)], {}, 'RandomFlip run on whole batches'),
        ([dict(type='Invert', prob=1.0), RESIZE], {}, 'Invert, Resize cannot be batched'),
        ([dict(type='ResizeEdge', scale=16)], {}, 'their sizes differ'),
        ([RESIZE], {'cache_gb': 1e-6}, 'fast.cache_gb is 1e-06'),
        ([RESIZE], {'stage': 'test'}, 'read only once'),
        ([RESIZE], {'wrap': repeat_dataset}, 'RepeatDataset overrides __getitem__'),
    ],
)
def test_every_plan_yields_upstream_batches_and_a_summary(transforms, options, summary, cub_root):
    Image.new('RGB', (30, 60), 'red').save(next(cub_root.rglob('1.jpg')))
    upstream, fast = build_loaders(cub_root, *transforms, **options)
    assert summary in fast.prepare_data()[0].summary
    assert_same_batches(upstream, fast)


def test_uploaded_images_yield_upstream_batches(cub_root):
    upstream, fast = build_loaders(cub_root, RESIZE)
    fast.prepare_data()[0].source.upload_images(CPU)
    assert_same_batches(upstream, fast)


def test_second_run_reuses_private_cache_file(cub_root, cache_directory):
    assert_same_batches(*build_loaders(cub_root, RESIZE))
    (file,) = list_cache_files(cache_directory)
    inode = file.stat().st_ino
    assert_same_batches(*build_loaders(cub_root, RESIZE))
    assert [path.stat().st_ino for path in list_cache_files(cache_directory)] == [inode]
    assert not file.stat().st_mode & 0o077


def test_edit_with_same_size_and_mtime_invalidates_cache(cub_root):
    path = next(cub_root.rglob('1.jpg'))
    Image.new('RGB', (30, 30), 'red').save(path, 'BMP')
    assert_same_batches(*build_loaders(cub_root, RESIZE))
    before = path.stat()
    Image.new('RGB', (30, 30), 'blue').save(path, 'BMP')
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same_batches(*build_loaders(cub_root, RESIZE))


def test_changed_transform_setting_invalidates_cache(cub_root):
    assert_same_batches(*build_loaders(cub_root, RESIZE))
    assert_same_batches(*build_loaders(cub_root, RESIZE | {'interpolation': 'nearest'}))


def test_changed_decoding_option_invalidates_cache(cub_root, monkeypatch):
    Image.new('RGBA', (30, 30)).save(next(cub_root.rglob('1.jpg')), 'PNG')
    for level in (255, 128):
        monkeypatch.setitem(LOAD, 'background', (level,) * 3)
        assert_same_batches(*build_loaders(cub_root, RESIZE))


@pytest.mark.parametrize('length', [0, 10, 5000])
def test_truncated_file_is_rewritten_and_partial_file_is_removed(length, cub_root, cache_directory):
    build_loaders(cub_root, RESIZE)[1].prepare_data()
    (file,) = list_cache_files(cache_directory)
    shutil.copy(file, leftover := cache_directory / f'.{file.name}.123.partial')
    os.truncate(file, length)
    assert_same_batches(*build_loaders(cub_root, RESIZE))
    assert not leftover.exists()


def test_unwritable_directory_disables_cache(cub_root, cache_directory):
    cache_directory.write_text('a file')
    upstream, fast = build_loaders(cub_root, RESIZE)
    assert 'not cached' in fast.prepare_data()[0].summary
    assert_same_batches(upstream, fast)


@pytest.mark.parametrize('stage', ['train', 'test'])
def test_multi_label_image_is_rejected(stage, cub_root):
    upstream, fast = build_loaders(cub_root, RESIZE, stage=stage)
    get_data_info = upstream.dataset.get_data_info
    upstream.dataset.get_data_info = lambda i: (
        get_data_info(i) | ({'gt_label': [1, 2]} if i == 4 else {})
    )
    with pytest.raises(DataError, match=r'5\.jpg has 2 labels'):
        list(fast)


def make_blank_images(count):
    return [np.zeros((100, 100), np.uint8)] * count


def test_interrupt_leaves_no_partial_file(cache_directory):
    def decode_until_interrupt():
        yield from make_blank_images(2)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        CacheDirectory(1).fetch_images('a', 3, 0, decode_until_interrupt())
    assert [path.name for path in cache_directory.iterdir() if path.suffix != '.lock'] == []


def test_concurrent_runs_decode_once():
    decoded = []

    def decode_images():
        decoded.append(True)
        yield from make_blank_images(300)

    with ThreadPoolExecutor(4) as pool:
        fetched = list(
            pool.map(
                lambda _: CacheDirectory(1).fetch_images('a', 300, 0, decode_images()), range(4)
            )
        )
    assert len(decoded) == 1
    assert all(images.get_stacked_view().shape == (300, 100, 100, 1) for images in fetched)


def test_eviction_removes_only_least_recently_used_cache_file(cache_directory):
    cache = CacheDirectory(50_000 / 1e9)
    for age, key in enumerate('ab'):
        os.utime(cache.fetch_images(key, 2, 20_000, make_blank_images(2)).path, (age, age))
    (cache_directory / 'notes.txt').write_text('mine')
    cache.fetch_images('a', 2, 20_000, [])
    cache.fetch_images('c', 2, 20_000, make_blank_images(2))
    assert [path.stem for path in list_cache_files(cache_directory)] == ['a', 'c']
    assert (cache_directory / 'notes.txt').exists()


def test_mapped_file_is_not_evicted(cache_directory):
    cache = CacheDirectory(50_000 / 1e9)
    training = cache.fetch_images('a', 4, 40_000, make_blank_images(4))
    with pytest.raises(NotCacheableError, match='cache_gb'):
        cache.fetch_images('b', 2, 20_000, make_blank_images(2))
    assert list_cache_files(cache_directory) == [training.path]


def test_limits_hold_when_size_is_underestimated(cache_directory, monkeypatch):
    with pytest.raises(NotCacheableError, match='cache_gb'):
        CacheDirectory(50_000 / 1e9).fetch_images('a', 6, 1, make_blank_images(6))
    monkeypatch.setattr(shutil, 'disk_usage', lambda _: SimpleNamespace(free=100_000))
    with pytest.raises(NotCacheableError, match='free space'):
        CacheDirectory(1).fetch_images('a', 6, 1, make_blank_images(6))
    assert not list_cache_files(cache_directory)


@given(st.lists(arrays(np.uint8, array_shapes(min_dims=2, max_dims=3)), min_size=1, max_size=4))
def test_packed_images_round_trip_any_shape(tmp_path_factory, images):
    path = tmp_path_factory.mktemp('packed') / 'images'
    with path.open('wb') as file:
        file.writelines(PackedImages.serialize(images))
    for packed in (PackedImages.from_arrays(images), PackedImages.from_file(path, len(images))):
        for index, image in enumerate(images):
            np.testing.assert_array_equal(
                pickle.loads(pickle.dumps(packed))[index], image, strict=True
            )


def test_stored_format_is_pixels_then_little_endian_shapes(cache_directory):
    cache_directory.mkdir()
    content = bytes(range(8)) + struct.pack('<6q', 1, 2, 3, 2, 1, 0)
    (cache_directory / 'key.fgreg-images').write_bytes(content)
    images = CacheDirectory(1).fetch_images('key', 2, 0, [])
    assert images[0].tolist() == [[[0, 1, 2], [3, 4, 5]]]
    assert images[1].tolist() == [[6], [7]]


TOKENS = np.arange(6 * 50 * 40, dtype=np.float32).reshape(6, 50, 40) / 16  # 24 kB as float16


def fetch_tokens(key, chunks=(TOKENS[:4], TOKENS[4:]), limit_bytes=1e9):
    return CacheDirectory(limit_bytes / 1e9).fetch_array(key, TOKENS.shape, np.float16, chunks)


def fail_if_consumed():
    yield pytest.fail('the chunks were consumed')


def test_array_is_computed_once_and_rewritten_if_truncated(cache_directory):
    expected = TOKENS.astype(np.float16)
    np.testing.assert_array_equal(fetch_tokens('a/b c'), expected, strict=True)
    np.testing.assert_array_equal(fetch_tokens('a/b c', fail_if_consumed()), expected, strict=True)
    os.truncate(next(cache_directory.glob('*.fgreg-array')), 1000)
    np.testing.assert_array_equal(fetch_tokens('a/b c'), expected, strict=True)


def test_arrays_and_images_share_limit_and_eviction(cache_directory):
    CacheDirectory(1).fetch_images('a', 4, 0, make_blank_images(4))
    view = fetch_tokens('b', limit_bytes=45_000)[2:]
    assert not list_cache_files(cache_directory)
    with pytest.raises(NotCacheableError, match='cache_gb'):
        fetch_tokens('c', fail_if_consumed(), limit_bytes=45_000)
    del view
    fetch_tokens('c', limit_bytes=45_000)
    assert len([*cache_directory.glob('*.fgreg-array')]) == 1


def test_log_names_cache_once(cache_directory, monkeypatch):
    messages = []
    monkeypatch.setattr(MMLogger.get_current_instance(), 'info', messages.append)
    fetch_tokens('a')
    fetch_tokens('b')
    (message,) = messages
    assert str(cache_directory) in message and 'fgreg clear-cache' in message


def test_clear_cache_deletes_only_cache_files(cache_directory, capsys):
    assert clear_cache() == (cache_directory, 0, 0) and not cache_directory.exists()
    CacheDirectory(1).fetch_images('a', 1, 0, make_blank_images(1))
    tokens = fetch_tokens('b')
    (cache_directory / '.c.fgreg-array.123.partial').write_bytes(bytes(6))
    write_atomically(cache_directory / 'models/d.fgreg-model', bytes(100))
    write_atomically(weights := cache_directory / 'models/weights.npz', b'mine')
    other_names = {'notes.txt', 'a.fgreg-images.bak', '.notes.txt.123.partial', 'tokens.npy'}
    for name in other_names:
        (cache_directory / name).write_text('mine')
    assert clear_cache() == (cache_directory, 4, 10_024 + 24_000 + 6 + 100)
    assert [*weights.parent.iterdir()] == [weights]
    assert {path.name for path in cache_directory.iterdir()} - {
        'fgreg.lock',
        'models',
    } == other_names
    assert tokens[0, 0, 16] == 1  # a running job keeps its mapping

    fetch_tokens('b')
    assert main(['clear-cache']) == 0
    assert f'Deleted 1 cache files (0.0 MB) from {cache_directory}\n' in capsys.readouterr().out
