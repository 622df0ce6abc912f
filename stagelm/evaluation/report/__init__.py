"""`report.html`: one page that works offline, for `evaluate`, `audit` and `shrink`.

All that comes from users is one JSON value, which the scripts put into text nodes, and escape for Plotly.
"""

import base64
import hashlib
from importlib import resources
from pathlib import Path
from typing import Any, Literal

import jinja2

from stagelm import __version__, files

NAME = "report.html"

_SHOWN_CHARACTERS = 4000  # of a text


def write(folder: Path, kind: Literal["evaluation", "audit", "shrink"], title: str, data: dict[str, Any]) -> None:
    def read(name: str, package: str = __name__) -> str:
        return resources.files(package).joinpath(name).read_text(encoding="utf-8")

    scripts = [read("package_data/plotly.min.js", "plotly"), read("page.js") + read(f"{kind}.js")]
    checksums = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    templates = jinja2.Environment(loader=jinja2.FunctionLoader(read), autoescape=True)
    parts = {"style": read("page.css"), "scripts": scripts, "checksums": checksums, "version": __version__}
    files.write_text(folder / NAME, templates.get_template(f"{kind}.html").render(title=title, data=data, **parts))


def shortened(text: str) -> str:
    half, hidden = _SHOWN_CHARACTERS // 2, len(text) - _SHOWN_CHARACTERS
    return f"{text[:half]} (... {hidden:,} more characters ...) {text[-half:]}" if hidden > 100 else text
