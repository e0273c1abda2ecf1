"""Three cases with errors at known positions, for the tests of the reports."""

import numpy as np
from support import command, save

from brats_jax.data.phantoms import make_phantom

NAME = "=<!--<script><img src=x onerror=alert(1)>$_$'"
FALSE_POSITIVES = [(x, y, z) for x, y in [(8, 10), (40, 10), (40, 44)] for z in (8, 15, 22, 29)]


def write_evaluations(directory):
    """In evaluation `a`, `NAME` has false positives and a missed lesion. `b` is nearly right."""
    rows = ["case,flair,t1ce,seg"]
    for i, name in enumerate([NAME, "b", "c"]):
        image, truth = make_phantom(i, (48, 56, 40))[0], np.zeros((48, 56, 40), np.uint8)
        truth[18:30, 20:34, 12:26] = 2
        truth[21:27, 24:30, 16 - i : 22] = 4
        clean = np.roll(truth, i, axis=0)
        noisy = clean.copy()
        if name == NAME:
            truth[6:10, 42:46, 18:22] = clean[6:10, 42:46, 18:22] = 2
            noisy[tuple(np.transpose(FALSE_POSITIVES))] = 2
        noisy[18, 20, 12] = 0
        files = {"flair": image[..., 0], "t1ce": image[..., 2], "seg": truth}
        paths = [
            save(directory / f"data/{i}_{role}.nii.gz", array) for role, array in files.items()
        ]
        rows.append(",".join([name, *map(str, paths)]))
        save(directory / f"noisy/{name}.nii.gz", noisy)
        save(directory / f"clean/{name}.nii.gz", clean)
    (directory / "list.csv").write_text("\n".join(rows))
    for output, predictions in [("a", "noisy"), ("b", "clean")]:
        flags = f"--predictions={directory / predictions}", f"--output={directory / output}"
        assert command("evaluate", *flags, f"--data={directory}/list.csv", "--release=2021") == 0
