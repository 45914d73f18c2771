"""One function for each command: it calls the API with the parsed options, and prints."""

from typing import Any

from mmengine.dist import is_main_process

from .. import apis
from ..errors import DataError, UsageError, escape_text
from ..report.data_summary import print_assessment
from ..report.study_tables import format_tables
from ..report.terminal import print_error_report, print_robustness_report, print_table

DEMO_ATTACKS = ('clean', 'fgsm', 'pgd', 'reliable')


def print_line(text: str) -> None:
    print(escape_text(text), flush=True)


def _print_image_counts(image_count: int, excluded_count: int, is_validation_model: bool) -> None:
    reason = ', because the model has trained on them' if excluded_count else ''
    print(f'Tested {image_count:,} images; {excluded_count:,} excluded{reason}.')
    if is_validation_model:
        print('These validation images were scored by the head that was fitted without them.')


def run_demo(output_directory: Any, device: str) -> None:
    print('Training and attacking three models on handwritten digits ...', flush=True)
    rows = []
    for method, report in apis.run_demo(output_directory, device=device):
        print(f'Finished {method}.', flush=True)
        accuracies = (f'{report.accuracy(attack):.1f}' for attack in DEMO_ATTACKS)
        rows.append((method, *accuracies, ', '.join(report.flagged) or 'none'))
    print_line(f'Each model has a checkpoint and a robustness.html under {output_directory}')
    print(f'\nAccuracy (%) on {report.num_images} test digits, at Linf {report.ball.label}:')
    columns = ('Method', 'Clean', 'FGSM', 'PGD', 'Reliable', 'Masking')
    print_table(columns, rows, numeric=(1, 2, 3, 4))
    print('Reliable is the figure to quote: the worst case for each image over strong attacks.')


def run_train(**options: Any) -> None:
    result = apis.train_model(**options)
    if result.assessment:
        print_assessment(result.assessment)
    if is_main_process() and result.checkpoint:
        print_line(f'The model is {result.checkpoint}')


def run_test(**options: Any) -> None:
    result = apis.evaluate_model(**options)
    if not is_main_process():
        return
    rows = ((k, f'{v:.4f}' if isinstance(v, float) else str(v)) for k, v in result.metrics.items())
    print_table(('Metric', 'Value'), rows, numeric=(1,))
    _print_image_counts(result.num_images, result.num_excluded, result.is_validation_model)
    if options['report_directory'] and result.errors:
        print_error_report(result.errors)
        print_line(f'Wrote errors.html and its tables as CSV to {options["report_directory"]}')


def run_robustness(**options: Any) -> None:
    result = apis.attack_model(**options)
    if is_main_process():
        print_robustness_report(result.report)
        _print_image_counts(
            result.report.num_images, result.num_excluded, result.is_validation_model
        )
        print_line(f'Wrote robustness.html, .json and .csv to {result.output_directory}')


def run_export(**options: Any) -> None:
    for path, description in apis.export_model(**options):
        print_line(f'Wrote {path} ({path.stat().st_size / 1e6:.1f} MB): {description}')


def run_explain(images: list[str], measures: list[str] | None, **options: Any) -> None:
    for name in ('class_name', 'eps') if measures else ('data_root', 'cfg_options', 'max_images'):
        if options.pop(name):
            raise UsageError(f'`{name}` has no use {"with" if measures else "without"} `measures`.')
    if bool(images) == bool(measures):
        raise UsageError('Give images after the checkpoint, or else `measures`.')
    if measures:
        from ..report.explanation_measures import format_measure_rows  # imports matplotlib

        result = apis.measure_explanations(measures=measures, **options)
        columns = ['', 'Images', *result.names]
        print_table(columns, format_measure_rows(result.estimates), range(1, len(columns)))
        if result.num_excluded:
            print(f'{result.num_excluded:,} test images excluded, as a model has trained on them.')
        print_line(f'Means with 95% intervals. The curves are in {result.page_path}')
        return
    del options['seed']
    gallery = apis.explain_images(images=images, **options)
    count, errors = len(gallery.predictions), gallery.errors
    print_line(f'Explained {count:,} of {count + len(errors):,} images in {gallery.page_path}')
    if errors:
        raise DataError(f'{len(errors)} could not be explained. The first: {errors[0]}')


def run_plot(**options: Any) -> None:
    print_line(f'Wrote {apis.plot_training(**options).path}')


def run_compare(**options: Any) -> None:
    result = apis.compare_methods(**options)
    if options['dry_run']:
        rows = (
            (r.name, r.seed, r.get_state(), ', '.join(r.read_versions()), r.directory)
            for r in result.runs
        )
        print_table(('Run', 'Seed', 'State', 'Version', 'Directory'), rows, numeric=(1,))
        return
    for title, (columns, *table_rows), caption in format_tables(result.summaries):
        print(f'\n{title}')
        print_table(columns, table_rows, numeric=range(1, len(columns)))
        print_line(caption)
    if count := len(result.failures):
        raise UsageError(
            f'{count} of {len(result.runs)} runs failed. The same command retries them.'
        )


def run_clear_cache() -> None:
    path, file_count, byte_count = apis.clear_cache()
    print_line(f'Deleted {file_count:,} cache files ({byte_count / 1e6:,.1f} MB) from {path}')


COMMANDS: dict[str, Any] = {
    'demo': run_demo,
    'train': run_train,
    'test': run_test,
    'robustness': run_robustness,
    'export': run_export,
    'explain': run_explain,
    'plot': run_plot,
    'compare': run_compare,
    'clear-cache': run_clear_cache,
}
