"""Writes explanations as PNG and JSON files, and as one self-contained HTML page."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor

from ..evaluation.explanations.explained_model import ExplainedFile, ModelExplanation
from ..explain import Regions, TopEvidence
from ..explain.saliency import compute_cell_centers
from .overlays import Canvas, resize_for_display
from .pages import load_template
from .thumbnails import encode_data_url

FORMAT_VERSION = 1
FILTER_COUNT = 5


class Panel(NamedTuple):
    name: str
    caption: str
    pil_image: Image.Image

    def encode_image(self) -> str:
        return encode_data_url(self.pil_image)


def _to_array(batch_of_one: Tensor) -> np.ndarray:
    return batch_of_one[0].cpu().numpy()


def _make_evidence_records(top: TopEvidence, logit: float) -> list[dict[str, Any]]:
    """Describe each region or filter. A fraction of a negative logit would have the wrong sign."""
    return [
        {'index': index, 'evidence': value, 'contribution': value / logit if logit > 0 else None}
        for index, value in zip(top.indices[0].tolist(), top.evidence[0].tolist())
    ]


def _format_evidence(record: dict[str, Any]) -> str:
    fraction = record['contribution']
    return f'{record["evidence"]:+.2f}' if fraction is None else f'{fraction:.1%}'


def _render_regions(
    regions: Regions, canvas: Canvas, to_pixels: np.ndarray, top_k: int
) -> tuple[dict[str, Any], list[Panel]]:
    logit, parts = float(regions.logits), regions.parts(top_k)
    filters, part_records = regions.filters(FILTER_COUNT), _make_evidence_records(parts, logit)
    centers = compute_cell_centers(to_pixels, *regions.evidence.shape[1:])
    record: dict[str, Any] = {
        'logit': logit,
        'evidence': regions.evidence[0].tolist(),
        'contributions': regions.contributions[0].tolist() if logit > 0 else None,
        'parts': [part | {'centre': centers[part['index']].tolist()} for part in part_records],
        'filters': _make_evidence_records(filters, logit),
    }
    unit = 'shares of the score' if logit > 0 else 'logits, as the score is not positive'
    part_labels = [_format_evidence(part) for part in part_records]
    filter_labels = [f'#{item["index"]}  {_format_evidence(item)}' for item in record['filters']]
    regions_image = canvas.draw_regions(_to_array(regions.evidence))
    parts_image = canvas.draw_parts(_to_array(parts.maps), parts.indices[0].tolist(), part_labels)
    return record, [
        Panel('regions', 'Regions: red for, blue against', regions_image),
        Panel('parts', f'Top parts ({unit})', parts_image),
        Panel(
            'filters', 'Top filters', canvas.draw_filters(_to_array(filters.maps), filter_labels)
        ),
    ]


def _render_explanation(
    result: ModelExplanation, size: tuple[int, ...], display_image: np.ndarray, top_k: int
) -> tuple[dict[str, Any], list[Panel]]:
    explained_model, transform, explanation, attacked = result
    canvas, to_pixels = Canvas(display_image, transform), np.diag([*size, 1]) @ transform

    def describe_class(logits: Tensor, label: Tensor | None = None) -> dict[str, Any]:
        index = int(logits.argmax() if label is None else label)
        name, probability = explained_model.model.classes[index], float(logits[0].softmax(0)[index])
        return {'index': index, 'name': name, 'probability': probability}

    record = {
        'checkpoint': explained_model.name,
        'predicted': describe_class(explanation.logits),
        'explained': describe_class(explanation.logits, explanation.classes),
        'input_to_photo': to_pixels[:2].tolist(),
        'layer': explained_model.explainer.layer.removeprefix('classifier.'),
        'grad_cam': explanation.grad_cam_cells[0].tolist(),
    }
    caption = 'Grad-CAM' if explanation.grad_cam_cells.any() else 'Grad-CAM: no region is in favour'
    panels = [Panel('grad_cam', caption, canvas.draw_heat_map(_to_array(explanation.grad_cam)))]
    if attacked:
        ball, attacked_input, after = attacked
        predicted, cells = describe_class(after.logits), after.grad_cam_cells[0].tolist()
        record['attacked'] = {'eps': ball.eps, 'predicted': predicted, 'grad_cam': cells}
        pixels = attacked_input.permute(1, 2, 0).contiguous().cpu().numpy()
        caption = 'After FGSM at {}: predicts {name} ({probability:.1%})'
        pil_image = canvas.draw_heat_map(_to_array(after.grad_cam), pixels)
        panels.append(Panel('attacked', caption.format(ball.label, **predicted), pil_image))
    if explanation.regions:
        record['sps'], sps_panels = _render_regions(explanation.regions, canvas, to_pixels, top_k)
        panels += sps_panels
    return record, panels


def write_gallery(
    files: Iterable[ExplainedFile], relative_paths: dict[str, str], directory: Path, top_k: int
) -> None:
    """Write into an empty directory file by file, so memory is flat and partial output is valid.

    `relative_paths` maps each file's path to the one that the output shows.
    """

    def write_files() -> Iterator[dict]:
        for number, file in enumerate(files, 1):
            stem = f'{number:04}_' + re.sub(r'[^\w-]+', '_', Path(file.path).stem)[:50]
            path, page_data = relative_paths[file.path], {}
            record: dict[str, Any] = {'format_version': FORMAT_VERSION, 'path': path}
            if file.image is None:
                record['error'] = str(file.error).replace(file.path, path)
            else:
                size, display = file.image.shape[1::-1], resize_for_display(file.image)
                rows = [_render_explanation(e, size, display, top_k) for e in file.explanations]
                for model_number, (_, panels) in enumerate(rows, 1):
                    for panel in panels:
                        name = f'{stem}.{model_number}.{panel.name}.png'
                        panel.pil_image.save(directory / name, compress_level=1)
                record |= {'size': size, 'models': [model for model, _ in rows]}
                original = Panel('original', 'The image', Image.fromarray(display))
                page_data = {'original': original, 'rows': rows}
            text = json.dumps(record, ensure_ascii=False)
            (directory / f'{stem}.json').write_text(text, 'utf-8', 'backslashreplace')
            yield record | page_data

    directory.mkdir(parents=True, exist_ok=True)
    with (directory / 'index.html').open('w', encoding='utf-8', errors='backslashreplace') as page:
        page.writelines(load_template('gallery').generate(entries=write_files()))
