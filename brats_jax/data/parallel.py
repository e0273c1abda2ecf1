"""Applies a function to many cases in threads, and collects the errors of all cases."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

from tqdm import tqdm

from brats_jax.data.cases import Case
from brats_jax.errors import UserError
from brats_jax.runtime import threads
from brats_jax.runtime.storage import WriteError


class HasDigest(Protocol):
    @property
    def image_digest(self) -> str: ...


class CaseError(UserError):
    """All errors of one case: in `problems` as they are, and in `lines` with the case's id."""

    def __init__(self, case: Case, problems: Iterable[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        self.lines = [f"{case.id}: {problem}" for problem in self.problems]
        super().__init__("\n".join(self.lines))


def map_cases[T](
    function: Callable[[Case], T], cases: Sequence[Case], title: str
) -> Iterator[tuple[Case, T | CaseError]]:
    """Yields each of `cases`, in order, with the result or the error of `function` for it.

    The calls run in threads with bounded prefetch, under a progress bar labelled `title`.
    """

    def call_function(case: Case) -> T | CaseError:
        try:
            return function(case)
        except WriteError:
            raise
        except UserError as error:
            # A new error, since this one's traceback would keep the voxels alive.
            return CaseError(case, error.problems if isinstance(error, CaseError) else [str(error)])

    results = zip(cases, threads.prefetch_map(call_function, cases), strict=True)
    yield from tqdm(results, title, len(cases), unit="case", delay=1, mininterval=1)


def read_unique_cases[Result: HasDigest](
    function: Callable[[Case], Result], cases: Sequence[Case], title: str
) -> tuple[list[Result], list[str]]:
    """Returns the results of `function` for the valid `cases`, and a line for each error.

    A case with the same images as an earlier one is an error. `title` labels the progress bar.
    """
    results, errors, cases_by_digest = [], [], dict[str, Case]()
    for case, result in map_cases(function, cases, title):
        if isinstance(result, CaseError):
            errors += result.lines
        elif (original := cases_by_digest.setdefault(result.image_digest, case)) is not case:
            errors.append(
                f"{case.id}: {case.files[0]} and its other images are a duplicate of case "
                f"{original.id} ({original.files[0]})"
            )
        else:
            results.append(result)
    return results, errors
