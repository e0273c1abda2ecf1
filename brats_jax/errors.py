"""The exceptions that users see as a message rather than a traceback."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """An error that the user can fix. The message names the cause, the value and the fix."""


class StopRequestedError(Exception):
    """A signal stopped the command, and running it again resumes the work."""

    STATUS = 75  # Unix's EX_TEMPFAIL.


def make_unknown_name_error(
    kind: str, name: object, choices: Iterable[str], *, max_listed: int | None = None
) -> UserError:
    """Returns the error for a `name` of a `kind`, such as "loss", that is not among `choices`.

    The message suggests the closest choice, or else lists up to `max_listed` of them.
    """
    choices = sorted(choices)
    if matches := difflib.get_close_matches(str(name), choices, n=1):
        hint = f"Did you mean {matches[0]!r}?"
    elif not choices:
        hint = "There are none to choose from."
    elif max_listed is not None and len(choices) > max_listed:
        hint = f"Choose from: {', '.join(choices[:max_listed])} and others."
    else:
        hint = f"Choose from: {', '.join(choices)}."
    return UserError(f"Unknown {kind} {name!r}. {hint}")


def make_list_error(heading: str, items: Iterable[str]) -> UserError:
    """Returns one error with `heading`, followed by an indented line for each of `items`."""
    return UserError("\n  ".join([heading, *items]))
