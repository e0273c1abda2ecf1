"""Rewrites the reference in api.md from the docstrings: `python docs/generate_api.py`."""

import annotationlib
import functools
import inspect
import re
import textwrap
from pathlib import Path
from typing import Any

from brats_jax import api

PAGE = Path(__file__).with_name("api.md")
MARKER = "<!-- generate_api.py writes the rest from the docstrings. -->\n"
SECTIONS = {
    "Commands as functions": "load_config train TrainResult evaluate EvaluationResult "
    "EvaluationResult.mean_dice EvaluationResult.cases EvaluationResult.lesions "
    "finetune convert plan",
    "Data": "load_dataset Dataset Dataset.schema make_batches make_augmentation",
    "Models": "build_model SegmentationModel SegmentationModel.variables SegmentationModel.apply "
    "SegmentationModel.init SegmentationModel.heads SegmentationModel.schema "
    "SegmentationModel.module model load TrainedModel TrainedModel.models save_model",
    "Steps": "create_train_state TrainState make_train_step",
    "Losses": "make_loss Voxels.from_head check_loss",
    "Prediction": "segment segment_arrays Segmentation predict_sliding_window score",
    "Errors": "UserError StopRequestedError",
}


def format_page() -> str:
    """Returns api.md, with its text up to `MARKER` unchanged."""
    paragraphs = [PAGE.read_text("utf-8").partition(MARKER)[0] + MARKER.strip()]
    for heading, names in SECTIONS.items():
        paragraphs += [f"## {heading}", *map(format_entry, names.split())]
    return "\n\n".join(paragraphs) + "\n"


def format_entry(name: str) -> str:
    """Returns the heading, signature and docstring of the dotted `name` in the API."""
    value = functools.reduce(getattr, name.split("."), api)
    is_function = inspect.isfunction(value) or inspect.ismethod(value)
    signature = [f"```text\n{format_signature(name, value)}\n```"] if is_function else []
    return "\n\n".join([f"### `{name}`", *signature, format_docstring(inspect.getdoc(value) or "")])


def format_signature(name: str, function: Any) -> str:
    """Returns the call of `function` as `name`, with its defaults and without its annotations."""
    signature = inspect.signature(function, annotation_format=annotationlib.Format.STRING)
    parameters = [
        p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
    ]
    text = f"{name}{inspect.Signature(parameters)}"
    return textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False)


def format_docstring(docstring: str) -> str:
    """Returns a Google-style `docstring` as Markdown, with a list for each of its sections."""

    def format_section(match: re.Match[str]) -> str:
        title, body = match[1], re.sub(r"\n {3,}", " ", match[2])
        if title == "Returns":
            return f"**Returns:** {body.strip()}"
        items = re.findall(r"^  (.+?): (.+)", body, re.M)
        lines = [f"- `{names.replace(', ', '`, `')}`: {text}" for names, text in items]
        return "\n".join(["**Raises:**", "", *lines] if title == "Raises" else lines)

    return re.sub(
        r"^(Args|Attributes|Raises|Returns):((?:\n  .+)+)", format_section, docstring, flags=re.M
    )


if __name__ == "__main__":
    PAGE.write_text(format_page(), "utf-8")
