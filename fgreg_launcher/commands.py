"""One function for each command. Its docstring is the summary and the examples of `--help`.

Each option's `dest` is a parameter of the API function that the command calls.
"""

from pathlib import Path

from .options import (
    Parser,
    add_checkpoint,
    add_config_and_checkpoint,
    add_run_options,
    add_shared,
    parse_count,
)

# The names in the library's tables, which are too slow to import. A test keeps them equal.
METHODS = ('acad', 'sps', 'acad+sps', 'plain')
DEFAULT_METHOD = 'sps'
NORMS = ('Linf', 'L2')
PROTOCOLS = ('reliable', 'paper', 'autoattack', 'corruptions', 'blackbox')
ATTACKS = ('fgsm', 'pgd', 'square', 'jsma', 'newtonfool')
PAPER_SETUPS = ('fmnist', 'cifar', 'fine-grained', 'imagenet')
MEASURES = ('regions', 'deletion', 'boxes')


def add_demo_arguments(parser: Parser) -> None:
    """Train and attack three small models, with no data to fetch.

    fgreg demo
    """
    parser.add_argument(
        '--out',
        dest='output_directory',
        type=Path,
        default=Path('work_dirs/demo'),
        metavar='DIR',
        help='for checkpoints and reports (default: %(default)s)',
    )
    add_shared(parser, '--device')


def add_train_arguments(parser: Parser) -> None:
    """Train a model, from your own images or from a config.

    fgreg train --data birds --work-dir work_dirs/birds
    fgreg train acad_r18_cub --data-root data/CUB_200_2011
    fgreg train mmpretrain::convnext/convnext-tiny_32xb128_in1k.py --method sps
    fgreg train plain_digits --cfg-options train_cfg.max_epochs=2
    """
    parser.usage = '%(prog)s (CONFIG | --data PATH) [options]'
    add = parser.add_argument
    add('config', nargs='?', metavar='CONFIG', help='a file, a shipped name, or mmpretrain::PATH')
    add('--method', choices=METHODS, help=f"the head (default: the config's, or {DEFAULT_METHOD})")
    add('--epochs', type=parse_count, metavar='N', help="default: the config's, or by the data")
    add(
        '--backbone-weights', metavar='FILE', help="to start from, with timm's or MMPretrain's keys"
    )
    add('--init-from', metavar='CHECKPOINT', help='continue this model on later data')
    add(
        '--resume',
        nargs='?',
        const=True,
        default=False,
        type=lambda text: text == 'auto' or text,
        metavar='CHECKPOINT',
        help='continue from this checkpoint, or from the latest in the work directory',
    )
    add(
        '--adversarial',
        metavar='EPS',
        help='train against L-inf attacks of this radius, such as 2/255',
    )
    add_shared(parser, '--seed', help="for the weights and the batches (default: the config's)")
    add_shared(parser, '--amp')
    add('--no-validate', dest='validate', action='store_false', help='skip validation')
    add(
        '--auto-scale-lr',
        action='store_true',
        help='scale the learning rate by the total batch size over auto_scale_lr.base_batch_size',
    )
    _add_own_data_arguments(parser)
    add_run_options(parser, 'data_root')


def _add_own_data_arguments(parser: Parser) -> None:
    add = (group := parser.add_argument_group('your own data, in place of a config')).add_argument
    add('--data', metavar='PATH', help='class directories, a label list or a CSV')
    add_shared(group, '--image-dir')
    add('--backbone', metavar='NAME', help="timm's (default: DINOv2-S; ResNet if adversarial)")
    add('--size', type=parse_count, metavar='N', help='the side of the input, in pixels')
    add('--fine-tune', action='store_true', help='train the backbone too (default: it is frozen)')
    add('--group-column', metavar='NAME', help='hold out images with one value in it together')


def add_test_arguments(parser: Parser) -> None:
    """Measure a checkpoint's accuracy, and see what it gets wrong.

    fgreg test work_dirs/birds/model.pth --report report
    fgreg test work_dirs/birds/model.pth --data-root other_birds --out metrics.json
    """
    add_config_and_checkpoint(parser)
    add = parser.add_argument
    add('--out', dest='output_path', metavar='FILE.json', help='also write the metrics here')
    add(
        '--report',
        dest='report_directory',
        metavar='DIR',
        help='also write per-class accuracy, confusions, calibration and the wrong images here',
    )
    add('--tta', action='store_true', help='average the scores of each image and its mirror image')
    add_shared(parser, '--amp')
    add_shared(parser, '--image-dir')
    add_run_options(parser, 'data')


def add_predict_arguments(parser: Parser) -> None:
    """Classify image files and directories.

    fgreg predict work_dirs/birds/model.pth new_photos --out predictions.csv
    """
    add_checkpoint(parser)
    add = parser.add_argument
    add('images', nargs='+', metavar='IMAGES', help='files, or directories to search at any depth')
    add(
        '--out',
        dest='output_path',
        metavar='FILE.csv',
        help='write the table here (default: print it)',
    )
    add('--top-k', type=parse_count, default=3, metavar='K', help='classes for each (default: 3)')
    add('--report', dest='report_path', metavar='FILE.html', help='also show the images by class')
    add(
        '--precision',
        type=float,
        default=0.95,
        metavar='P',
        help='the fraction of confident answers that must be right (default: %(default)s)',
    )
    add('--exact', action='store_true', help='compute every score in fp32, from the full image')
    add_shared(parser, '--batch-size', default=16, help='images at a time (default: 16)')
    add_shared(parser, '--device')


def add_robustness_arguments(parser: Parser) -> None:
    """Attack a checkpoint, check for gradient masking, and write a report.

    fgreg robustness work_dirs/birds/model.pth --eps 2/255 --max-images 100
    """
    add_config_and_checkpoint(parser)
    add = parser.add_argument
    add('--eps', nargs='+', help="radii, such as 2/255 (default: the model's own, or 8/255)")
    add('--norm', choices=NORMS, help='what a radius is measured in (default: Linf)')
    add(
        '--protocol',
        nargs='+',
        choices=PROTOCOLS,
        metavar='NAME',
        help='any of %(choices)s (reliable always runs)',
    )
    add('--attacks', nargs='+', metavar='NAME', help=f'also {", ".join(ATTACKS)}, or an ART class')
    add('--transfer-from', metavar='CHECKPOINT', help='also transfer attacks from this model')
    add('--transfer-config', metavar='CONFIG', help='a config for that model, in place of its own')
    add(
        '--paper-setup',
        choices=PAPER_SETUPS,
        help='the settings of --protocol paper (default: judged from the data)',
    )
    add_shared(parser, '--max-images', '--batch-size', '--seed')
    add('--bf16', action='store_true', default=None, help='search in bf16, and verify in fp32')
    add(
        '--no-checks', dest='checks', action='store_false', default=None, help='skip masking checks'
    )
    add(
        '--out',
        dest='output_directory',
        metavar='DIR',
        help='for the report (default: in the work directory)',
    )
    add_shared(parser, '--image-dir')
    add_run_options(parser, 'data')


def add_explain_arguments(parser: Parser) -> None:
    """Show what a checkpoint looks at in images, or measure that over its dataset.

    fgreg explain work_dirs/birds/model.pth new_photos
    fgreg explain work_dirs/birds/model.pth --measure deletion --max-images 20
    """
    parser.usage = '%(prog)s CHECKPOINT (IMAGES... | --measure NAME...) [options]'
    add_checkpoint(parser)
    add = parser.add_argument
    # With nargs='*', argparse would not look for images after an option.
    add(
        'images', nargs='+', default=[], metavar='IMAGES', help='files or directories'
    ).required = False
    add('--beside', nargs='+', default=[], metavar='CHECKPOINT', help='further models to compare')
    add('--layer', metavar='NAME', help='for Grad-CAM, such as layer3 (default: the last map)')
    add('--top-k', type=parse_count, default=5, metavar='K', help="SPS's parts (default: 5)")
    add(
        '--out', dest='output_directory', metavar='DIR', help='new or empty (default: explanations)'
    )
    add_shared(parser, '--device')

    add = parser.add_argument_group('on images').add_argument
    add('--class', dest='class_name', metavar='NAME', help='to explain (default: the predicted)')
    add('--eps', help='also explain each image after FGSM of this radius, such as 2/255')

    group = parser.add_argument_group('over its dataset')
    group.add_argument(
        '--measure',
        dest='measures',
        nargs='+',
        choices=MEASURES,
        metavar='NAME',
        help='any of %(choices)s',
    )
    add_shared(group, '--data-root', '--cfg-options', '--max-images')
    add_shared(group, '--seed', default=0)


def add_export_arguments(parser: Parser) -> None:
    """Write a checkpoint as ONNX, and its weights alone as safetensors.

    fgreg export work_dirs/birds/model.pth --out birds.onnx
    """
    add_checkpoint(parser)
    parser.add_argument(
        '--out',
        dest='output_path',
        metavar='PATH',
        help='a .onnx or .safetensors file, or a directory for both (default: export/ beside it)',
    )
    parser.add_argument(
        '--include-preprocessing',
        action='store_true',
        help='write ONNX from one uint8 RGB image of any size to its scores',
    )


def add_plot_arguments(parser: Parser) -> None:
    """Plot a training run: loss, accuracy, and the ACAD paper's diagnostics.

    fgreg plot work_dirs/birds
    """
    add = parser.add_argument
    add('work_dir', type=Path, metavar='WORK_DIR', help='the work directory of a run')
    add(
        '--out',
        dest='output_path',
        metavar='FILE',
        help='.png, .svg or .pdf (default: curves.png in it)',
    )


def add_compare_arguments(parser: Parser) -> None:
    """Tabulate configs, or reproduce a paper's table, over several seeds.

    fgreg compare plain_digits acad_digits sps_digits --seeds 2
    fgreg compare acad_table5 --reduced --dry-run
    """
    parser.usage = '%(prog)s (CONFIG... | STUDY) [options]'
    add = parser.add_argument
    add(
        'names',
        nargs='+',
        metavar='CONFIG | STUDY',
        help='configs, the baseline first; or acad, sps, or one table, such as acad_table3',
    )
    add('--seeds', type=parse_count, metavar='N', help="seeds 0 to N-1 (default: 3, or a study's)")
    add(
        '--last-epochs',
        type=parse_count,
        metavar='N',
        help="average accuracy over these (default: 1, or a study's)",
    )
    add('--eps', help="the radius, such as 2/255 (default: the first config's, or the study's)")
    add('--protocol', choices=PROTOCOLS[:2], help="reliable omits the paper's slow attacks")
    add_shared(parser, '--max-images', help='attack a seeded sample of the test images')
    add('--no-robustness', dest='robustness', action='store_false', help='skip the attacks')
    add('--dry-run', action='store_true', help='only list the runs and their state')
    add(
        '--out',
        dest='output_directory',
        metavar='DIR',
        help='for the tables (default: in the work directory)',
    )

    add = parser.add_argument_group('a study').add_argument
    add('--reduced', action='store_true', help='its small form, for a CPU')
    add('--settings', nargs='+', metavar='NAME', help='only these of its datasets and networks')
    add('--methods', nargs='+', metavar='NAME', help='only these of its rows')

    group = parser.add_argument_group('every run')
    add_shared(group, '--data-root', '--cfg-options', '--fast', '--device')
    add_shared(
        group,
        '--work-dir',
        type=Path,
        default=Path('work_dirs/compare'),
        help='for the runs of all comparisons (default: %(default)s)',
    )
    group.add_argument(
        '--jobs', type=parse_count, metavar='N', help='runs at a time (default: one a GPU, or one)'
    )


def add_clear_cache_arguments(parser: Parser) -> None:
    """Delete the cached images, features and compiled models.

    fgreg clear-cache
    """


COMMANDS = {
    'demo': add_demo_arguments,
    'train': add_train_arguments,
    'test': add_test_arguments,
    'predict': add_predict_arguments,
    'robustness': add_robustness_arguments,
    'explain': add_explain_arguments,
    'export': add_export_arguments,
    'plot': add_plot_arguments,
    'compare': add_compare_arguments,
    'clear-cache': add_clear_cache_arguments,
}
