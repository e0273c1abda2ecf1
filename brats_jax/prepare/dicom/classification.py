"""Determines the MRI sequence of each series from its timings, image type and description."""

import re
from collections.abc import Sequence

from brats_jax.prepare.dicom.headers import Frame
from brats_jax.prepare.dicom.series import Series

MIN_SLICE_COUNT = 10
AMBIGUOUS_T1 = "t1 or t1ce"
_TERM_PATTERNS = {
    "t1": r"[sev]?t1w?|mp ?rage|f?spgr|bravo|mpr1|t1 ?(?:se|tse|fse|tfe|ffe|fl|mpr)\w*",
    "t2": r"[sev]?t2w?|t2 ?(?:se|tse|fse|frfse|spc)\w*",
    "flair": r"flair|fla|dark ?fluid|da ?fl|t2f",
    "pre": r"pre(?:gad|gd|contrast)?|nat(?:i[fv][eo]?)?|t1n|plain|non ?(?:con\w*|ce|enh\w*|ga?d)"
    r"|without|wo|w o|ohne|sans|sin|sem|senza|zonder|utan|uden|bez|no (?:c|gd|gad\w*|con\w*)"
    r"|unenhanced|before|vor|avant|pr[aä]e?|pré",
    "post": r"post(?:gad|gd|con\w*)?|(?:t1w? ?)?(?:c|ce|gd|gad|gado\w*|km|cm|mdc)|contrast\w*|ct1"
    r"|dotarem|clariscan|magnevist|(?:multi|pro)hance|gadavist",
    "localiser": r"(?:aahead ?)?scout|loc|locali[sz]er|survey|calibration|3 ?plane?|b[01]",
    "diffusion": r"dwi|dti|diff\w*|e?adc|trace\w*|b ?1000",
    "other": r"sw[ia]n?|t2w? ?star|hemo|perf\w*|pwi|dsc|dce|dyn\w*|asl|bold|fmri|tof|mr[av]|ciss"
    r"|fiesta|stir|dir|spine|cervical|orbits?|iac|pituitary|sella",
    "derived": r"m?mip|sub|subtract\w*|\w*map(?:ping)?|mask|seg\w*|ph|(?<!in )phase|imag(?:inary)?",
}
_EXCLUDING_TERMS = {"localiser", "diffusion", "other", "derived"}
_NO_AGENT = re.compile(r"(?<!\S)(?:-(?:c|gd|km)|(?:c|gd|km)-)(?!\S)")  # As opposed to "+C".
# Words that look like "pre", "post" or "contrast medium", but say nothing of a contrast agent.
_UNRELATED_TO_CONTRAST = re.compile(
    r"\b(?:pre|post) ?(?:op\w*|surg\w*|chir\w*|resec\w*|biops\w*|bx|treat\w*|therap\w*|tx|x?rt"
    r"|srs|gk|gamma|radi\w*|rad|chemo\w*|crani\w*|embol\w*|abla\w*|litt|trauma\w*|proc\w*|scan"
    r"|fossa|ant|shim\w*|sat)\b|\bant post\b|\b\d\d ?cm\b"
)
_EXCLUDED_IMAGE_TYPES = re.compile(
    r"LOCALIZER|PROJECTION|DIFFUSION|PERFUSION|MOSAIC|ADC|MIP|SUB|MAP|T2_STAR|(?<!IN_)PHASE"
    r"|\\(?:P|I|IMAGINARY|R|REAL|F|FAT)(?:\\|$)"
)
_NO_AGENT_VALUES = re.compile(r"|no?|none|no contrast\b.*|0(?:\.0*)?|false|n/?a|off|-+|native?")


def find_terms(text: str) -> list[str]:
    """Returns the known terms in a description, such as ["t1", "post"]. Only these are shown."""
    text = _NO_AGENT.sub(" native ", text.lower().replace("_", " "))
    text = re.sub(r"\W+", " ", text.replace("*", " star "))
    text = re.sub(r"(?<=[a-z]{2})(?=t[12]|3d|flair)|(?<=[23]d)|(?<=t[12])(?=[a-z]{4})", " ", text)
    text = _UNRELATED_TO_CONTRAST.sub(" ", text)
    return [term for term, forms in _TERM_PATTERNS.items() if re.search(rf"\b(?:{forms})\b", text)]


def classify_description(text: str, weighting: str | None = None) -> str | None:
    """Returns the sequence that `text` describes, if any. A known `weighting` overrides it."""
    terms = set(find_terms(text))
    # A "T1 FLAIR" is a T1, and a "T2 FLAIR" is a FLAIR.
    described = next((term for term in ("t1", "flair", "t2") if term in terms), None)
    if terms & _EXCLUDING_TERMS or (described, weighting) == ("t2", "t1"):  # That is a T2*.
        return None
    sequence = "flair" if (described, weighting) == ("flair", "t2") else weighting or described
    return "t1ce" if sequence == "t1" and "post" in terms and "pre" not in terms else sequence


def classify_visit(visit: Sequence[Series]) -> list[str | None]:
    """Returns the sequence of each series in `visit`: a name, `AMBIGUOUS_T1` or None.

    Some scanners list the contrast agent on every series of a visit. That tag therefore marks a
    T1ce only if the visit shows that the scanner distinguishes series by it.
    """
    sequences = [_classify_series(series) for series in visit]
    pairs = list(zip(visit, sequences, strict=True))
    described_t1ces = [series for series, sequence in pairs if sequence == "t1ce"]
    without_agent = [sequence for series, sequence in pairs if not _has_agent(series.frames[0])]
    is_tag_reliable = (
        len(visit) == 1 or "t1" in without_agent or (any(without_agent) and not described_t1ces)
    )

    def resolve_contrast(series: Series) -> str:
        if not _has_agent(series.frames[0]) or "pre" in find_terms(_get_description(series)):
            return "t1"
        if is_tag_reliable:
            return "t1ce"
        # A derived T1ce can be a reformat of this very series.
        precedes_t1ce = all(is_original(s) and s.number > series.number for s in described_t1ces)
        return "t1" if described_t1ces and precedes_t1ce else AMBIGUOUS_T1

    return [resolve_contrast(series) if name == "t1" else name for series, name in pairs]


def is_original(series: Series) -> bool:
    """Returns whether `series` was acquired, as opposed to reformatted or otherwise derived."""
    return not series.tags["ImageType"].upper().startswith("DERIVED")


def describe_series(series: Series) -> str:
    """Returns enough about `series` to choose it by, without any free text of its header."""
    frame = series.frames[0]
    plane = ("sagittal", "coronal", "axial")[int(abs(series.normal).argmax())]
    size = f"{frame.get_number('Columns'):.0f}x{frame.get_number('Rows'):.0f}x{len(series.frames)}"
    timings = {
        "TR": frame.get_number("RepetitionTime"),
        "TE": frame.echo_ms,
        "TI": frame.inversion_ms,
    }
    facts = [f"{plane} {size}", *(f"{name} {ms:.0f}" for name, ms in timings.items() if ms)]
    if _has_agent(frame):
        facts.append("with contrast agent")
    if not is_original(series):
        facts.append("derived")
    if terms := find_terms(_get_description(series)):
        facts.append(f"described as {' '.join(terms)}")
    if series.corrupt_file_count:
        facts.append(f"{series.corrupt_file_count} unreadable files")
    return ", ".join(facts)


def _classify_series(series: Series) -> str | None:
    """Returns the sequence of `series`, without regard to its contrast agent tags."""
    frame, description = series.frames[0], _get_description(series)
    tags = frame.tags
    image_type = "\\".join(tags[key] for key in ("ImageType", "FrameType", "ComplexImageComponent"))
    is_excluded = (
        len(series.frames) < MIN_SLICE_COUNT
        or _EXCLUDED_IMAGE_TYPES.search(image_type.upper())
        or (tags["Manufacturer"].startswith("GE") and tags["GEImageType"] in ("1", "2", "3"))
        or "EP" in tags["ScanningSequence"]
        or tags["EchoPlanarPulseSequence"] == "YES"
    )
    weighting = _infer_weighting(frame, is_described_as_t1="t1" in find_terms(description))
    if is_excluded or weighting in ("proton density", "t2*"):
        return None
    return classify_description(description, weighting)


def _get_description(series: Series) -> str:
    return series.tags["SeriesDescription"] or series.tags["ProtocolName"]


def _has_agent(frame: Frame) -> bool:
    if is_administered := frame.tags["ContrastBolusAgentAdministered"]:
        return is_administered == "YES"
    names = ("ContrastBolusAgent", "ContrastBolusAgentSequence", "ContrastBolusIngredient")
    amounts = ("ContrastBolusVolume", "ContrastBolusTotalDose")
    return any(not _NO_AGENT_VALUES.fullmatch(frame.tags[key].lower()) for key in names) or any(
        frame.get_number(key) > 0 for key in amounts
    )


def _infer_weighting(frame: Frame, *, is_described_as_t1: bool) -> str | None:
    """Returns "t1", "t2", "flair", "t2*" or "proton density" if the timings imply one."""
    repetition_ms = frame.get_number("RepetitionTime")
    echo_ms, inversion_ms = frame.echo_ms, frame.inversion_ms
    if not (repetition_ms and echo_ms):
        return None
    if echo_ms >= 60:
        if inversion_ms >= 1400:
            return "flair"
        return "t2" if repetition_ms >= 1500 and inversion_ms < 100 else None
    is_gradient_echo = (
        "GR" in frame.tags["ScanningSequence"]
        or frame.tags["EchoPulseSequence"] == "GRADIENT"
        or 0 < frame.get_number("FlipAngle") < 45
    )
    if is_gradient_echo and echo_ms >= 10 and not is_described_as_t1:
        return "t2*"
    if echo_ms < 35 and (repetition_ms < 1200 or 300 < inversion_ms < 1400):
        return "t1"
    # A gradient echo's long repetition time is that of its inversion, whose time may be absent.
    is_spin_echo = echo_ms > 8 and not inversion_ms and not is_described_as_t1
    return "proton density" if is_spin_echo and repetition_ms >= 1500 else None
