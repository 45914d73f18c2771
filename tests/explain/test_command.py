"""Tests on a model whose weights detect red and green, so that the expected maps are known."""

import json
import random
import shutil
from html.parser import HTMLParser
from unicodedata import normalize

import numpy as np
import pytest
import torch
from mmengine.config import Config
from mmengine.runner.checkpoint import CheckpointLoader
from mmpretrain.registry import DATASETS, MODELS, TRANSFORMS
from PIL import ExifTags, Image

from fgreg_plugin import Checkpoint, UsageError, explain_images, measure_explanations
from fgreg_plugin.cli import main
from fgreg_plugin.datasets.saved_split import SavedSplit
from fgreg_plugin.evaluation.explanations.measures import read_boxes
from fgreg_plugin.explain.saliency import fit_input_to_image_transform
from fgreg_plugin.report.overlays import PART_COLORS, Canvas

from ..inference.helpers import save_edited

CLASSES = ['<b>x', '山雀']
TEXT_FILES = ('.html', '.json')
RED, GREEN = (150, 40), (60, 80)  # (x, y) in an image of 200x120


def make_image():
    pixels = np.zeros((120, 200, 3), np.uint8)
    for channel, (x, y), radius in ((0, RED, 12), (1, GREEN, 7)):
        pixels[y - radius : y + radius, x - radius : x + radius, channel] = 255 - 100 * channel
    return Image.fromarray(pixels)


@pytest.fixture(scope='module')
def run_directory(tmp_path_factory):
    """A directory with model.pth, config.py, and three copies of the image in CUB's layout."""
    run_directory = tmp_path_factory.mktemp('explain')
    pipeline = [
        {'type': 'LoadImageFromFile'},
        {'type': 'Resize', 'scale': (64, 64)},
        {'type': 'CenterCrop', 'crop_size': 48},
        {'type': 'PackInputs'},
    ]
    dataset = {'type': 'CUBBirds', 'data_root': str(run_directory), 'pipeline': pipeline}
    backbone = {'type': 'CompactResNet', 'widths': (3, 3), 'depths': (1, 1), 'out_indices': (0, 1)}
    cfg = Config(
        {
            'model': {
                'type': 'ImageClassifier',
                'backbone': backbone,
                'head': {'type': 'SPSMidLevelHead', 'in_channels': (3, 3), 'num_classes': 2},
                'data_preprocessor': {'mean': [0.0] * 3, 'std': [255.0] * 3, 'to_rgb': True},
            },
            'train_dataloader': {'dataset': dataset | {'split': 'train'}},
            'test_dataloader': {'dataset': dataset | {'split': 'test'}},
        }
    )
    cfg.dump(run_directory / 'config.py')
    weights = MODELS.build(cfg.model | {'_scope_': 'mmpretrain'}).state_dict()
    for name, weight in weights.items():  # every layer is an identity on the channels
        if weight.ndim == 4:
            torch.nn.init.dirac_(weight)
        elif weight.ndim == 2:
            torch.nn.init.eye_(weight)
        elif name.endswith('bias'):
            weight.zero_()
    weights['head.classifier.high.weight'] *= 30
    meta = {'cfg': cfg.pretty_text, 'dataset_meta': {'classes': CLASSES}}
    torch.save({'state_dict': weights, 'meta': meta}, run_directory / 'model.pth')

    (run_directory / 'images').mkdir()
    for name in 'abc':
        make_image().save(run_directory / 'images' / f'{name}.png')
    for name, text in {
        'classes.txt': '1 <b>x\n2 山雀',
        'images.txt': '1 a.png\n2 b.png\n3 c.png',
        'image_class_labels.txt': '1 1\n2 1\n3 2',
        'train_test_split.txt': '1 1\n2 0\n3 0',
        'bounding_boxes.txt': '1 0 0 9 9\n2 135.0 25.0 30.0 30.0\n3 135 25 30 30',
    }.items():
        (run_directory / name).write_text(text, encoding='utf-8')
    return run_directory


def run_explain(run_directory, out, *arguments):
    return main(
        ['explain', str(run_directory / 'model.pth'), *map(str, arguments), '--out', str(out)]
    )


def read_json(path):
    return json.loads(path.read_text(encoding='utf-8'))


class ParsedPage(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.texts, self.sources = [], []
        self.feed(path.read_text(encoding='utf-8'))

    def handle_data(self, data):
        self.texts.append(data)

    def handle_starttag(self, tag, attributes):
        self.sources += [value for name, value in attributes if name in ('src', 'href')]


@pytest.mark.parametrize(
    ('options', 'position'), [([], RED), (['--class', '山雀'], GREEN), (['--class', '1'], GREEN)]
)
def test_maps_align_with_object_after_rotation_resizing_and_cropping(
    run_directory, tmp_path, options, position
):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    make_image().transpose(Image.Transpose.ROTATE_90).save(tmp_path / 'rotated.png', exif=exif)
    assert run_explain(run_directory, tmp_path / 'out', *options, tmp_path / 'rotated.png') == 0

    (model,) = read_json(tmp_path / 'out' / '0001_rotated.json')['models']
    assert model['predicted']['name'] == '<b>x'
    assert np.allclose(model['input_to_photo'], [[150, 0, 25], [0, 90, 15]], atol=0.5)
    assert np.abs(np.subtract(model['sps']['parts'][0]['centre'], position)).max() < 12
    assert np.sum(model['sps']['contributions']) == pytest.approx(1)
    overlay = np.array(Image.open(tmp_path / 'out' / '0001_rotated.1.grad_cam.png'), float)
    is_warm = (overlay[..., 0] > 60) & (overlay[..., 2] < 10) & (overlay[..., 1] > 0)
    center = np.argwhere(is_warm).mean(0)[::-1] * 200 / overlay.shape[1]
    assert np.abs(center - position).max() < 4


def test_gallery_escapes_names_and_continues_after_unreadable_file(run_directory, tmp_path, capsys):
    image_directory, out = tmp_path / 'inputs', tmp_path / 'out'
    (image_directory / 'deep').mkdir(parents=True)
    (image_directory / '<i>bad.jpg').write_bytes(b'no image')
    for directory in (image_directory, image_directory / 'deep'):
        make_image().save(directory / 'same.png')
    options = ['--beside', run_directory / 'model.pth', '--class', '山雀', '--eps', '0.9']
    assert run_explain(run_directory, out, image_directory, *options) == 2
    assert '<i>bad.jpg is damaged' in capsys.readouterr().err

    page = ParsedPage(out / 'index.html')
    assert {*CLASSES, '<i>bad.jpg'} <= set(page.texts)
    assert all(source.startswith('data:') for source in page.sources)
    assert len(list(out.glob('*.png'))) == 2 * 2 * 5
    assert 'error' in read_json(out / '0001__i_bad.json')
    for model in read_json(out / '0003_same.json')['models']:
        assert model['attacked']['predicted']['name'] == '山雀'


def test_default_output_directory_never_overwrites(run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in 'ab':
        assert (
            main(
                ['explain', str(run_directory / 'model.pth'), f'{run_directory}/images/{name}.png']
            )
            == 0
        )
    written = sorted(path.as_posix() for path in tmp_path.glob('*/*.json'))
    assert written == [
        f'{tmp_path}/explanations/0001_a.json',
        f'{tmp_path}/explanations_2/0001_b.json',
    ]


@pytest.mark.parametrize(
    ('arguments', 'message'),
    [
        ([], 'Give images'),
        (['missing.jpg'], 'missing.jpg does not exist'),
        (['images', '--class', '2'], "no class '2'"),
        (['images', '--eps', '8'], '8/255'),
        (['images', '--top-k', '0'], '--top-k'),
        (['images', '--layer', 'layer9'], "no layer named 'layer9'"),
        (['images', '--max-images', '3'], '--max-images has no use'),
        (['images', '--out', 'images'], '--out must be new or empty'),
    ],
)
def test_invalid_arguments_are_rejected_before_writing(
    run_directory, monkeypatch, capsys, arguments, message
):
    monkeypatch.chdir(run_directory)
    assert main(['explain', 'model.pth', *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(run_directory.rglob('index.html'))


@pytest.mark.parametrize('has_config', [True, False])
def test_measures_match_known_values(run_directory, tmp_path, has_config):
    options = ['--config', run_directory / 'config.py'] * has_config
    assert (
        run_explain(run_directory, tmp_path, *options, '--measure', 'regions', 'deletion', 'boxes')
        == 0
    )
    figures = read_json(tmp_path / 'measures.json')['models'][0]['figures']
    assert figures['regions/needed'] == {'mean': 1, 'margin': None, 'images': 1}
    assert figures['regions/total']['mean'] == 48 * 48
    for name in ('grad_cam', 'sps'):
        # Both test images have the red square's box, and one of them is of the green class.
        assert figures[f'boxes/{name}/best'] == {
            'mean': 50,
            'margin': pytest.approx(50 * 12.706, rel=1e-4),  # Student's t, from tables
            'images': 2,
        }
        assert figures[f'boxes/{name}/chance']['mean'] == pytest.approx(100 / 15, abs=1.5)
    assert figures['deletion/grad_cam/gain']['mean'] > 5
    assert len(ParsedPage(tmp_path / 'index.html').sources) == 3


@pytest.mark.parametrize(
    ('wrapper', 'images'),
    [
        ({'type': 'RepeatDataset', 'times': 3}, 8),
        ({'type': 'KFoldDataset', 'num_splits': 4, 'seed': 0}, 6),
    ],
)
def test_regions_use_each_trained_image_once_after_run_is_moved(
    run_directory, tmp_path, wrapper, images
):
    data, split_file = tmp_path / 'data', tmp_path / 'split.json'
    for index in range(10):
        (data / CLASSES[index % 2]).mkdir(parents=True, exist_ok=True)
        make_image().rotate(index).save(data / CLASSES[index % 2] / f'{index}.png')
    dataset = {'type': 'LabelledImages', 'data_root': str(data), 'split_file': str(split_file)}
    assert len(DATASETS.build(dataset)) == 8
    make_image().rotate(20).save(data / CLASSES[0] / 'added_later.png')
    split = split_file.read_bytes()

    dataset |= {'data_root': 'gone', 'split_file': str(tmp_path / 'gone' / 'split.json')}
    dataset['pipeline'] = [{'type': 'RandomFlip', 'prob': 0.5}]
    wrapped = {'_delete_': True, **wrapper, 'dataset': dataset}
    save_edited(
        run_directory / 'model.pth', tmp_path / 'model.pth', {'train_dataloader.dataset': wrapped}
    )
    assert run_explain(tmp_path, tmp_path / 'out', '--measure', 'regions', '--data-root', data) == 0
    figures = read_json(tmp_path / 'out' / 'measures.json')['models'][0]['figures']
    assert figures['regions/total']['images'] == images
    assert split_file.read_bytes() == split
    assert not (tmp_path / 'gone').exists()


def test_saved_training_dataset_is_sanitized(run_directory, tmp_path, capsys):
    settings = {'train_dataloader.dataset.type': 'unknown_package.Birds'}
    save_edited(run_directory / 'model.pth', tmp_path / 'model.pth', settings)
    assert run_explain(tmp_path, tmp_path / 'out', '--measure', 'regions') == 2
    assert 'not accepted from a checkpoint' in capsys.readouterr().err


def test_measures_accept_checkpoint_without_class_names(run_directory, tmp_path):
    checkpoint = torch.load(run_directory / 'model.pth')
    del checkpoint['meta']['dataset_meta']
    torch.save(checkpoint, tmp_path / 'model.pth')
    assert run_explain(tmp_path, tmp_path / 'out', '--measure', 'boxes') == 0


def test_legend_does_not_cover_parts():
    canvas, maps = Canvas(np.zeros((90, 90, 3), np.uint8), np.eye(3)), np.eye(9).reshape(9, 3, 3)
    overlay = canvas.draw_parts(maps[:5], range(5), ['100.0%'] * 5)
    centers = [(15, 15), (45, 15), (75, 15), (15, 45), (45, 45)]
    assert tuple(map(overlay.getpixel, centers)) == PART_COLORS[:5]
    assert overlay.getpixel((2, 80)) == (0, 0, 0)


@pytest.mark.parametrize(
    'line', ['2 1 2 3 4', '1 1 2 3', '1 1,5 2 3 4', '1 1 2 0 4', '1 nan 2 3 4']
)
def test_invalid_box_error_names_line(tmp_path, line):
    (tmp_path / 'images.txt').write_text('1 a.jpg')
    (tmp_path / 'bounding_boxes.txt').write_text(line)
    with pytest.raises(UsageError, match=r'\.txt:1: '):
        read_boxes(tmp_path)


def test_transform_fit_recovers_padding_and_flipping():
    steps = [
        {'type': 'ResizeEdge', 'scale': 100, 'edge': 'long', 'backend': 'pillow'},
        {'type': 'Pad', 'size': (100, 100), 'pad_val': 128},
        {'type': 'RandomFlip', 'prob': 1.0},
    ]

    def preprocess(image):
        results = {'img': image}
        for step in steps:
            results = TRANSFORMS.build(step)(results)
        return results['img']

    expected = [[-1, 0, 1], [0, 2, 0], [0, 0, 1]]
    assert np.allclose(fit_input_to_image_transform(preprocess, 300, 600), expected, atol=0.005)
    with pytest.raises(UsageError, match='not an affine map'):
        fit_input_to_image_transform(lambda image: np.roll(image, 20, 0), 50, 50)


def test_erasure_replaces_requested_region_with_noise(run_directory):
    image = np.array(make_image())[..., ::-1]
    for region, label, is_red_erased in (
        ('most', 0, True),
        ('second', 0, False),
        ('most', 1, False),
    ):
        settings = {'checkpoint': run_directory / 'model.pth', 'region': region, 'share': 0.05}
        erase = TRANSFORMS.build({'type': 'EraseSalient', **settings})
        first, second = (erase({'img': image, 'gt_label': label})['img'] for _ in range(2))
        changed = (first != image).any(2)
        assert np.array_equal(first, second)
        assert changed.mean() == pytest.approx(0.05, abs=1e-3)
        assert abs(changed[30:50, 140:160].mean() - is_red_erased) < 0.1


def test_grayscale_array_model_is_measured_and_explains_rgb_file(trained_acad, tmp_path):
    checkpoint = str(trained_acad[1])
    options = ['--measure', 'deletion', '--max-images', '30']
    assert main(['explain', checkpoint, *options, '--out', str(tmp_path / 'measures')]) == 0
    figures = read_json(tmp_path / 'measures' / 'measures.json')['models'][0]['figures']
    curve = figures['deletion/grad_cam/salient/curve']
    assert curve['images'] == 30
    assert curve['mean'][0] > 50 > curve['mean'][-1]

    make_image().save(tmp_path / 'a.png')
    assert main(['explain', checkpoint, f'{tmp_path}/a.png', '--out', f'{tmp_path}/files']) == 0
    (model,) = read_json(tmp_path / 'files' / '0001_a.json')['models']
    assert np.allclose(model['input_to_photo'], [[200, 0, 0], [0, 120, 0]], atol=1)


@pytest.mark.parametrize(('saved_form', 'requested_form'), [('NFD', 'NFC'), ('NFC', 'NFD')])
def test_class_is_found_in_either_normal_form(run_directory, tmp_path, saved_form, requested_form):
    checkpoint = torch.load(run_directory / 'model.pth')
    checkpoint['meta']['dataset_meta']['classes'] = ['tit', normalize(saved_form, 'mésange')]
    torch.save(checkpoint, tmp_path / 'model.pth')
    arguments = run_directory / 'images' / 'a.png', '--class', normalize(requested_form, 'mésange')
    assert run_explain(tmp_path, tmp_path / 'out', *arguments) == 0
    assert read_json(tmp_path / 'out' / '0001_a.json')['models'][0]['explained']['index'] == 1


def test_gallery_and_measures_hold_no_absolute_path(run_directory, tmp_path):
    make_image().save(tmp_path / 'good.png')
    (tmp_path / 'bad.png').write_bytes(b'no image')
    images = tmp_path / 'good.png', tmp_path / 'bad.png'
    assert run_explain(run_directory, tmp_path / 'gallery', *images) == 2
    options = ['--config', run_directory / 'config.py', '--data-root', run_directory]
    options += ['--cfg-options', f'train_dataloader.dataset.data_root={run_directory}']
    assert run_explain(run_directory, tmp_path / 'measures', '--measure', 'boxes', *options) == 0
    texts = [path.read_text('utf-8') for path in tmp_path.glob('*/*') if path.suffix in TEXT_FILES]
    assert len(texts) == 5 and all(str(tmp_path.parent) not in text for text in texts)


def test_api_reads_checkpoint_once_and_preserves_random_state(run_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    paths, load_checkpoint = [], CheckpointLoader.load_checkpoint

    def record_load(path, *args, **kwargs):
        paths.append(path)
        return load_checkpoint(path, *args, **kwargs)

    monkeypatch.setattr(CheckpointLoader, 'load_checkpoint', record_load)
    checkpoint, image = run_directory / 'model.pth', run_directory / 'images' / 'a.png'
    state = random.getstate(), torch.get_rng_state().tolist()
    gallery = explain_images(checkpoint, image, class_name=1)
    measured = measure_explanations(checkpoint, ['regions', 'boxes'])
    assert (random.getstate(), torch.get_rng_state().tolist()) == state and len(paths) == 2
    assert gallery.predictions == {str(image): '<b>x'} and not gallery.errors
    assert measured.estimates[0]['boxes/sps/best'].mean == 50
    assert gallery.page_path.is_file() and measured.page_path.parent.name == 'explanations_2'
    with pytest.raises(UsageError, match='`top_k` must be at most 10, got 11'):
        explain_images(checkpoint, image, top_k=11)
    with pytest.raises(UsageError, match='`measures` must be among'):
        measure_explanations(checkpoint, 'insertion')


def test_measures_exclude_images_that_any_checkpoint_trained_on(run_directory, tmp_path):
    checkpoints = []
    for run in range(2):
        for index in range(10):
            directory = tmp_path / f'data{run}' / CLASSES[index % 2]
            directory.mkdir(parents=True, exist_ok=True)
            make_image().rotate(3 * index + 40 * run).save(directory / f'{run}_{index}.png')
        dataset = {'type': 'LabelledImages', 'data_root': str(tmp_path / f'data{run}')}
        checkpoints.append(saved := Checkpoint(run_directory / 'model.pth'))
        saved.data_record = DATASETS.build(
            dataset | {'saved_split': SavedSplit()}
        ).compute_data_record()
        saved.config.test_dataloader.dataset.type = 'LabelledImages'
        shutil.copytree(tmp_path / f'data{run}', tmp_path / 'mixed', dirs_exist_ok=True)
    for beside, expected in (([], (12, 8)), (checkpoints[1:], (4, 16))):
        options = dict(data_root=tmp_path / 'mixed', output_directory=tmp_path / str(len(beside)))
        result = measure_explanations(checkpoints[0], 'deletion', beside=beside, **options)
        count = result.estimates[0]['deletion/sps/gain'].image_count
        assert (count, result.num_excluded) == expected
