"""Writes a data audit as a CSV file and a self-contained HTML page."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..evaluation.audit_records import AuditFinding
from ..files import make_paths_relative
from .pages import write_page
from .spreadsheet import write_csv
from .thumbnails import encode_thumbnails

COLUMNS = ('path', 'issue_type', 'suggested_label', 'label', 'score', 'related_path')
MAX_PAGE_FINDINGS = {
    'label_error': 150,
    'outlier': 60,
    'exact_duplicate': 30,
    'near_duplicate': 60,
    'unreadable': 200,
}


def write_audit(
    findings: Sequence[AuditFinding], output_directory: str | Path, loader: Mapping | None = None
) -> None:
    """Write all findings to audit.csv, in their order, and the first of each type to audit.html.

    `loader` is the first transform of the model's pipeline, which decodes the thumbnails.
    """
    paths = make_paths_relative(p or '' for f in findings for p in (f.path, f.related_path))
    findings = [
        finding._replace(path=paths[finding.path], related_path=paths[finding.related_path or ''])
        for finding in findings
    ]
    rows = (
        (
            *(finding.path, finding.issue_type, finding.suggested_label, finding.label),
            None if finding.score is None else f'{finding.score:.4f}',
            finding.related_path,
        )
        for finding in findings
    )
    # A byte-order mark would become part of the first column's name in `csv.DictReader`.
    write_csv(Path(output_directory, 'audit.csv'), [COLUMNS, *rows], 'utf-8')

    sections, files = [], []
    for issue_type, limit in MAX_PAGE_FINDINGS.items():
        if matches := [finding for finding in findings if finding.issue_type == issue_type]:
            sections.append((issue_type, len(matches), matches[:limit]))
            if issue_type != 'unreadable':
                files += [file for f in matches[:limit] for file in (f.file, f.related_file)]
    write_page(
        Path(output_directory, 'audit.html'),
        'audit',
        sections=sections,
        thumbnails=encode_thumbnails(files, loader),
    )
