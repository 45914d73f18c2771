"""Renders the HTML pages, whose templates extend `base.html.jinja` and escape all text."""

from pathlib import Path
from typing import Any

import jinja2

from ..files import write_output


def load_template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True, trim_blocks=True
    )
    environment.globals['zip'] = zip
    environment.filters['format_count'] = '{:,}'.format
    environment.filters['format_percent'] = '{:.1%}'.format
    return environment.get_template(f'{name}.html.jinja')


def write_page(path: Path, template_name: str, marker: str = '', **context: Any) -> None:
    """Render a template with `context`, and write it as `write_output` does."""
    page = load_template(template_name).render(**context)
    write_output(path, page.encode(errors='backslashreplace'), marker)
