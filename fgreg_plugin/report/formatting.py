"""A robustness report's text and tables, shared by the terminal and the HTML page."""

from ..robustness.records import AccuracyResult, RobustnessReport

ATTACK_COLUMNS = ('Attack', 'eps (pixels)', 'Accuracy', '95% interval', 'Reliable', 'Note')
CORRUPTION_CAPTION = 'Corruptions by severity (not comparable with ImageNet-C)'


def format_headline(report: RobustnessReport) -> str:
    low, high = next(result.interval for result in report.figures if result.name == 'reliable')
    doubt = ', NOT TRUSTWORTHY' if report.trusted is False else ''
    return (
        f'{report.clean_accuracy:.2f}% clean, {report.robust_accuracy:.2f}% robust{doubt} '
        f'(95% interval {low:.1f}-{high:.1f}) at {report.ball.norm} {report.ball.label}, '
        f'on {report.num_images:,} images.'
    )


def _format_row(result: AccuracyResult) -> tuple[str, ...]:
    return (
        result.name,
        result.ball.label if result.ball else '',
        f'{result.accuracy:.2f}',
        f'{result.interval[0]:.1f}-{result.interval[1]:.1f}',
        '' if result.reliable_accuracy is None else f'{result.reliable_accuracy:.2f}',
        result.note,
    )


def make_attack_table(
    report: RobustnessReport,
) -> tuple[tuple[str, ...], list[tuple[str, ...]], range]:
    """Return the non-empty columns' names, the rows, and the numeric columns' indices.

    A reliable accuracy in another attack's row gets no row of its own, except for the headline.
    """
    paired_balls = {
        result.ball for result in report.figures if result.reliable_accuracy is not None
    }
    results = [
        result
        for result in report.figures
        if result.protocol != 'corruptions'
        and (
            result.name != 'reliable'
            or result.ball == report.ball
            or result.ball not in paired_balls
        )
    ]
    names = [result.name for result in results]
    results.sort(key=lambda x: (names.index(x.name), x.ball.min_eps if x.ball else 0))
    columns = zip(ATTACK_COLUMNS, *map(_format_row, results))
    header, *rows = zip(*(column for column in columns if any(column[1:])))
    return header, rows, range(1, len(header) - ('Note' in header))


def make_corruption_rows(report: RobustnessReport) -> list[list[str]]:
    rows: dict[str, list[str]] = {}
    for result in report.figures:
        if result.protocol == 'corruptions':
            name = result.options['corruption']
            rows.setdefault(name, [name]).append(f'{result.accuracy:.2f}')
    return list(rows.values())


def format_notes(report: RobustnessReport) -> list[str]:
    adaptations = ', '.join(report.settings['adaptations'])
    notes = [f'The reliable protocol adapted to this model: {adaptations}.'] if adaptations else []
    if (rho := report.rho_adv) is None:
        return notes
    value = 'undefined' if rho.mean is None else f'{rho.mean:.4f} in {rho.units}'
    if rho.mean_in_pixels is not None and rho.units != 'pixels':
        value += f' ({rho.mean_in_pixels:.4f} in pixels)'
    return [
        *notes,
        f"The paper's settings are those for: {report.settings['paper_setup']}.",
        f'rho_adv (Eq. 10) is {value}; left out because the class never changed: '
        f'{rho.never_changed}. It follows the FGSM direction, so masking inflates it too.',
    ]
