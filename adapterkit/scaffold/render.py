"""Render a host's folder of templates, which is shaped like what it writes."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from adapterkit.scaffold import quoting
from adapterkit.scaffold.plan import File, Files

TEMPLATES = Path(__file__).parents[1] / "templates"
SUFFIX = ".jinja"


def render(folder: str, context: Mapping[str, Any]) -> Files:
    """Each `*.jinja` under `templates/<folder>` gives a file, unless it renders to nothing. Paths are templates too."""
    root = TEMPLATES / folder
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(root),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.globals.update(context)
    environment.filters.update(
        py=quoting.python_literal,
        py_items=quoting.python_items,
        sh=lambda value: shlex.quote(str(value)),
        bracketed=quoting.bracketed,
        comment=quoting.comment,
        imports=quoting.imports,
    )
    files = {}
    for name in environment.list_templates(filter_func=lambda name: name.endswith(SUFFIX)):
        if (text := environment.get_template(name).render()).strip():
            path = Path(environment.from_string(name.removesuffix(SUFFIX)).render())
            files[path] = File(text.encode(), executable=path.suffix == ".sh")
    return files
