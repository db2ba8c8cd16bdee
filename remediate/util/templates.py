"""The folders that ship beside the package, and the jinja2 templates among them."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import jinja2


def shipped(folder: str) -> Path:
    """Locate `templates`, `deploy` or `inventories`: inside an installed wheel, or else in the checkout."""
    package = Path(__file__).parents[1]
    return package / "_shipped" / folder if (package / "_shipped").is_dir() else package.parent / folder


@functools.cache
def environment() -> "jinja2.Environment":
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("templates")),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        keep_trailing_newline=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, /, **values: Any) -> str:
    return environment().get_template(template).render(values)
