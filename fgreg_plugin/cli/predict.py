"""`fgreg predict`, which runs a cached model without importing torch or the MM libraries."""

import sys
from typing import Any

from fgreg_launcher import import_plugin

from ..errors import DataError, escape_text
from ..file_prediction import classify_files
from ..runtime import model_cache
from ..runtime.prediction import PredictionOptions


def run_predict(
    checkpoint: str,
    images: list[str],
    output_path: str | None,
    report_path: str | None,
    config: str | None,
    device: str,
    **options: Any,
) -> None:
    checked_options, output = PredictionOptions(**options), output_path or sys.stdout
    entry = None if config else model_cache.find_entry(checkpoint)
    if model := entry and model_cache.read_entry(entry, device):
        summary = classify_files(lambda: model, images, output, report_path, checked_options)
    else:
        import_plugin()
        from ..apis import predict_files

        options |= dict(config=config, device=device, report_path=report_path)
        summary = predict_files(checkpoint, images, output, **options)
    image_count, errors = summary
    if output_path:
        print(escape_text(f'Wrote {image_count - len(errors)} predictions to {output_path}'))
    if report_path:  # the standard output may hold the table
        print(escape_text(f'Wrote the page {report_path}'), file=sys.stderr)
    if errors:
        raise DataError(f'{len(errors)} of {image_count} files have no prediction: {errors[0]}')
