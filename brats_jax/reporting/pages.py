"""Writes `report.html`: a single file that loads nothing from the network."""

import base64
import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from brats_jax.reporting.tables import Table
from brats_jax.runtime.output_directory import OutputKind
from brats_jax.runtime.storage import write_text

JsonObject = dict[str, Any]
REPORT_NAME = "report.html"
_ASSETS = Path(__file__).with_name("assets")
_SCRIPTS = "elements state charts table views viewer browser cases differences curves panels start"


@dataclasses.dataclass(frozen=True)
class ReportSection:
    """A heading, followed by whichever of the other fields are set, in this order.

    Attributes:
      figure: The content of a PNG file.
      widget: A key of `WIDGETS` in `assets/start.js`, and the JSON data that it renders.
      is_collapsed: Whether only the heading is visible until it is clicked.
    """

    heading: str
    notes: Sequence[str] = ()
    table: Table | None = None
    figure: bytes | None = None
    code: str = ""
    widget: tuple[str, Any] | None = None
    is_collapsed: bool = False


def write_report(
    directory: Path, title: str, sections: Sequence[ReportSection], kind: OutputKind
) -> None:
    """Writes `sections` to `report.html` in `directory`, as an output of `kind`."""

    def read_asset(name: str) -> str:
        return (_ASSETS / name).read_text("utf-8")

    script_names = _SCRIPTS.split() if any(section.widget for section in sections) else []
    template = jinja2.Template(
        read_asset("page.html"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = template.render(
        title=title,
        sections=sections,
        style=read_asset("page.css"),
        script="\n".join(read_asset(f"{name}.js") for name in script_names),
        encode_data_uri=encode_data_uri,
        encode_script_json=encode_script_json,
    )
    with kind.write_file(directory / REPORT_NAME) as temporary_path:
        write_text(temporary_path, page)


def encode_script_json(value: Any) -> str:
    """Returns `value` as JSON in which no string can close the enclosing script element."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
    return text.replace("<", "\\u003c")


def encode_data_uri(content: bytes, image_format: str) -> str:
    """Returns the data URI of the image file `content`; `image_format` is "png" or "jpeg"."""
    return f"data:image/{image_format};base64,{base64.b64encode(content).decode()}"


def get_display_name(directory: Path) -> str:
    """Returns the name of `directory`, prefixed by its arm or run if it is a trial or a fold."""
    *parents, name = directory.resolve().parts
    names = [name]
    while len(parents) > 1 and re.fullmatch(r"seed\d+(-fold\d+)?|fold\d+|evaluation", names[0]):
        names.insert(0, parents.pop())
    return "/".join(names)
