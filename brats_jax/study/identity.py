"""Digests of the inputs that decide a trial's result."""

import contextlib
import dataclasses
import functools
import hashlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from brats_jax.data.cases import Case
from brats_jax.data.pseudonyms import hash_patient, pseudonymise_case_id
from brats_jax.errors import UserError
from brats_jax.runs import checkpoints
from brats_jax.runs.buckets import get_local_path
from brats_jax.runtime.output_directory import hash_file
from brats_jax.runtime.storage import get_cache_directory, read_json, write_json
from brats_jax.runtime.threads import prefetch_map
from brats_jax.scoring.rules import get_rules
from brats_jax.train.launch import DataSources


@dataclasses.dataclass(frozen=True)
class StudyData:
    """The labelled cases of `--data` and of `--val_data`."""

    sources: DataSources
    cases: Sequence[Case]
    val_cases: Sequence[Case]

    @functools.cached_property
    def digest(self) -> str:
        """Covers every field of every case, with each file's content in place of its path."""
        file_digests = _hash_files(self._files)
        descriptions = [
            # trust_names decides only whether a case is refused.
            [dataclasses.asdict(dataclasses.replace(case, trust_names=False)) for case in cases]
            for cases in (self.cases, self.val_cases)
        ]
        return hash_json(json.dumps(descriptions, sort_keys=True, default=file_digests.get))

    @functools.cached_property
    def legacy_digest(self) -> str:
        """The digest of release 0.1.0: the files' sizes and times, and the years of the rules."""
        stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, self._files)]
        years = {get_rules(case.release).year for case in (*self.cases, *self.val_cases)}
        return hash_json([*stats, *sorted(years - {"2023"})])

    @functools.cached_property
    def metadata_mtime_ns(self) -> int:
        """When a CSV or JSON file that describes the cases was last modified; 0 if none does."""
        roots = {Path(source) for source in (self.sources.data, self.sources.val_data) if source}
        directories = {directory for file in self._files for directory in file.parents[:2]}
        names = "dataset.json", "prepared.json"
        paths = [*roots, *(path / name for path in roots | directories for name in names)]
        return max((path.stat().st_mtime_ns for path in paths if path.is_file()), default=0)

    def matches_split(self, split: Mapping[str, Sequence[Mapping[str, str]]]) -> bool:
        """Returns whether a run's `split` has each of `cases`, with the same id and patient."""
        entries = *split["train"], *split["validation"]
        patients = {pseudonymise_case_id(entry["id"]): entry["patient"] for entry in entries}
        return all(
            hash_patient(patients.get(pseudonymise_case_id(case.id), ""))
            == hash_patient(case.patient)
            for case in self.cases
        )

    @functools.cached_property
    def _files(self) -> list[Path]:
        cases = *self.cases, *self.val_cases
        return [path for case in cases for path in case.files if path.is_file()]


def hash_json(value: object) -> str:
    """Returns 16 hexadecimal digits of the SHA-256 digest of `value` as JSON."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def hash_weights(run: str) -> str | None:
    """Returns a digest of the weights that `train.init_from=run` loads; None if there are none."""
    with contextlib.suppress(UserError, OSError):
        path = get_local_path(run)
        if path.is_file():
            return hash_file(path)
        if description := checkpoints.read_best_info(path) or checkpoints.get_latest_step(path):
            return hash_json(description)
    return None


def _hash_files(paths: Sequence[Path]) -> dict[Path, str]:
    """Digests are cached by path and inode metadata, so a data set is read only once."""
    cache_path = get_cache_directory() / "digests" / f"{hash_json(list(map(str, paths[:1])))}.json"
    cached = {}
    with contextlib.suppress(UserError, OSError):
        cached = read_json(cache_path)

    def get_entry(path: Path) -> tuple[str, str]:
        stat = path.stat()
        key = hash_json([str(path), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns])
        return key, cached.get(key) or hash_file(path)

    entries = list(prefetch_map(get_entry, paths))
    if dict(entries) != cached:
        write_json(cache_path, dict(entries))
    return {path: digest for path, (_, digest) in zip(paths, entries, strict=True)}
