"""The outputs and the errors of `evaluate`."""

import json
import os
import re
import shutil
import sys

import numpy as np
import pytest
from support import command, file_of, read_csv, save

from brats_jax.data import label_mappings
from brats_jax.data.phantoms import make_phantom
from brats_jax.labels import RELEASES, SEQUENCES
from brats_jax.runs.directory import open_run

TISSUES = RELEASES["2021"].scheme
TRUTH = make_phantom(0, (48, 56, 40))[1]  # As labels of `TISSUES`.


def encode_labels(labels, release):
    return label_mappings.LABEL_MAPPINGS[release].get_value_lookup(TISSUES)[labels]


def evaluate_pair(directory, predicted, truth, *flags):
    save(directory / "predictions/a.nii.gz", predicted)
    save(directory / "truth/a/a_seg.nii.gz", truth)
    paths = f"--predictions={directory}/predictions", f"--data={directory}/truth"
    return command("evaluate", *paths, f"--output={directory}/out", *flags)


def read_summary(directory):
    return json.loads((directory / "summary.json").read_text())


def read_report_tables(directory):
    return re.findall("<table>.*?</table>", (directory / "report.html").read_text("utf-8"), re.S)


def test_every_output_names_its_rules(tmp_path, capsys):
    labels = encode_labels(TRUTH, "2024-gli")
    for flags, year, regions in [((), "2024", 6), (("--rules=2023",), "2023", 3)]:
        assert evaluate_pair(tmp_path, labels, labels, "--release=2024-gli", *flags) == 0
        rows = read_csv(tmp_path / "out/cases.csv")
        assert [row["rules"] for row in rows] == [f"{year} GLI"] * regions
        assert read_summary(tmp_path / "out")["rules"] == year
        assert f"rules of {year} GLI" in capsys.readouterr().out
        assert [f"{year} GLI" in table for table in read_report_tables(tmp_path / "out")] == [
            True
        ] * 2
    assert " ".join(rows[0]) == (
        "case region dice sensitivity ppv specificity hd95 hd95_area nsd lesion_dice lesion_hd95 "
        "lesion_nsd lesion_tp lesion_fp lesion_fn rules caveats"
    )


def test_radiotherapy_has_one_region(tmp_path):
    tumour = (TRUTH > 0).astype(np.uint8)
    assert evaluate_pair(tmp_path, tumour, tumour, "--release=2024-men-rt") == 0
    (row,) = read_csv(tmp_path / "out/cases.csv")
    assert (row["region"], row["rules"], row["lesion_tp"]) == ("GTV", "2024 MEN-RT", "1")


def test_a_region_without_a_label_is_left_out_of_the_means(tmp_path, capsys):
    labels = encode_labels(TRUTH, "2021")
    assert evaluate_pair(tmp_path, 0 * labels, labels, "--release=2021", "--rules=2026") == 0
    assert "2021 has no label for RC" in capsys.readouterr().out
    assert read_csv(tmp_path / "out/cases.csv")[-1]["caveats"] == "region has no label"
    assert read_summary(tmp_path / "out")["mean_dice"] == 0
    assert command("compare", *[tmp_path / "out"] * 2, f"--output={tmp_path}/comparison") == 0
    assert float(read_csv(tmp_path / "comparison/means.csv")[0]["mean Dice"]) == 0


@pytest.mark.parametrize(
    ("predicted_release", "truth_release"),
    [
        ("nnunet", "2023-gli"),
        ("nnunet", "2021"),
        ("2021", "2024-gli"),
        ("2023-gli", "2015"),
        ("2023-gli", "2024-ped"),
    ],
)
def test_another_label_mapping_is_refused_until_it_is_named(
    predicted_release, truth_release, tmp_path, capsys
):
    pair = (
        encode_labels(np.roll(TRUTH, 1, 0), predicted_release),
        encode_labels(TRUTH, truth_release),
    )
    assert evaluate_pair(tmp_path, *pair, f"--release={truth_release}") == 2
    assert f"--predictions_release={predicted_release} " in capsys.readouterr().err
    assert not (tmp_path / "out/cases.csv").exists()

    def evaluate_dice(mapping):
        flags = f"--release={truth_release}", f"--predictions_release={mapping}"
        evaluate_pair(tmp_path, *pair, *flags)
        return [row["dice"] for row in read_csv(tmp_path / "out/cases.csv")]

    translated, untranslated = evaluate_dice(predicted_release), evaluate_dice(truth_release)
    assert any("better than" in note for note in read_summary(tmp_path / "out")["notes"])
    pair = encode_labels(np.roll(TRUTH, 1, 0), truth_release), pair[1]
    assert translated == evaluate_dice(truth_release) != untranslated


@pytest.mark.parametrize("release", ["2015", "2021", "2023-gli", "2024-gli", "2024-ped"])
def test_poor_predictions_are_not_taken_for_another_label_mapping(release):
    release, rng = RELEASES[release], np.random.default_rng(0)
    poor = [np.roll(TRUTH, shift, axis) for shift in range(1, 12) for axis in range(3)]
    poor.append(rng.integers(0, 4, TRUTH.shape))
    # All of one tissue, or one tissue taken for another that is there.
    poor += [np.array([0, label, label, label])[TRUTH] for label in (1, 2, 3)]
    poor += [np.array(table)[TRUTH] for table in ([0, 1, 1, 3], [0, 1, 3, 3], [0, 2, 2, 3])]
    poor += [np.array(table)[TRUTH] for table in ([0, 1, 2, 2], [0, 1, 2, 1], [0, 3, 2, 3])]
    lookup_table = release.scheme.get_label_lookup(TISSUES.tissues)
    tallies = [
        label_mappings.count_confusions(lookup_table[labels], release, lookup_table[TRUTH], release)
        for labels in poor
    ]
    assert not any(label_mappings.suggest_label_mapping(counts, release) for counts in tallies)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such file names")
@pytest.mark.parametrize("spelling", [os.fsdecode(b"M\xfcller"), "Mu\u0308ller"])
def test_a_prediction_is_found_however_its_name_is_encoded(spelling, tmp_path):
    save(tmp_path / f"predictions/{spelling}.nii.gz", encode_labels(TRUTH, "2021"))
    save(tmp_path / "truth/Müller/Müller_seg.nii.gz", encode_labels(TRUTH, "2021"))
    paths = f"--predictions={tmp_path}/predictions", f"--data={tmp_path}/truth"
    assert command("evaluate", *paths, "--release=2021", f"--output={tmp_path}") == 0
    assert read_summary(tmp_path)["mean_dice"] == 1


def test_a_failed_evaluation_deletes_old_scores_and_keeps_other_files(tmp_path, capsys):
    labels, output_directory = encode_labels(TRUTH, "2021"), tmp_path / "out"
    assert evaluate_pair(tmp_path, labels, labels, "--release=2021") == 0
    (output_directory / "notes.txt").write_text("mine")
    assert evaluate_pair(tmp_path, labels, labels + 9, "--release=2021") == 2
    assert [path.name for path in output_directory.glob("[!.]*")] == ["notes.txt"]

    (output_directory / "report.html").write_text("mine")
    assert evaluate_pair(tmp_path, labels, labels, "--release=2021") == 2
    assert "would be replaced" in capsys.readouterr().err
    assert (output_directory / "report.html").read_text() == "mine"


def test_held_out_goes_by_images_and_not_by_bare_numbers(slice_run, phantoms, tmp_path, capsys):
    run = shutil.copytree(slice_run, tmp_path / "run")
    split = open_run(run).split
    for number, case in enumerate(split["train"], start=1):
        case["patient"] = str(number)
    (run / "split.json").write_text(json.dumps(split))
    seen, unseen = (int(split[part][0]["id"][-2:]) for part in ("train", "validation"))
    lines = [f"case,patient,{','.join(SEQUENCES)},seg"]
    for case, patient, index in [("a", 1, unseen), ("b", 9, unseen), ("c", 9, seen)]:
        files = [str(file_of(phantoms, index, name)) for name in (*SEQUENCES, "seg")]
        lines.append(f"{case},{patient},{','.join(files)}")
    (tmp_path / "list.csv").write_text("\n".join(lines))
    flags = f"--run={run}", f"--data={tmp_path}/list.csv", "--release=2021"
    assert command("evaluate", *flags, "--held_out", f"--output={tmp_path}/out") == 0
    assert {row["case"] for row in read_csv(tmp_path / "out/cases.csv")} == {"a"}
    assert list(read_summary(tmp_path / "out")["skipped"]) == ["b", "c"]
    printed = capsys.readouterr().out
    assert "as another scan of the patient is a training case: b" in printed
    assert "as a training case has the same images: c" in printed
    assert "count as unseen: a" in printed


def test_caveats_reach_every_output(slice_run, phantoms, tmp_path, capsys):
    run = shutil.copytree(slice_run, tmp_path / "run")
    config = json.loads((run / "config.json").read_text())
    config["augment"]["drop_sequences"] = 0.1
    (run / "config.json").write_text(json.dumps(config))
    name = open_run(run).split["train"][0]["id"]
    case = shutil.copytree(phantoms / name, tmp_path / name)
    (case / f"{name}_t1ce.nii.gz").unlink()

    assert (
        command(
            "evaluate",
            f"--run={run}",
            f"--data={case}",
            "--without_t1ce",
            f"--output={tmp_path}/out",
        )
        == 0
    )
    common = "generated phantom; in training set; predicted without t1ce"
    assert [row["caveats"] for row in read_csv(tmp_path / "out/cases.csv")] == [
        common,
        f"{common}; unreliable",
        f"{common}; unreliable",
    ]
    assert read_summary(tmp_path / "out")["missing_sequences"] == {name: ["t1ce"]}
    overview = read_summary(tmp_path / "out")["table"][0]["caveats"]
    for text in [overview, capsys.readouterr().out, *read_report_tables(tmp_path / "out")]:
        assert all(caveat in text for caveat in [*common.split("; "), "unreliable"])

    # The stored predictions keep their caveats, until another model replaces them.
    stored_flags = f"--predictions={tmp_path}/out/predictions", f"--data={case}"
    assert command("evaluate", *stored_flags, f"--output={tmp_path}/again") == 0
    tables = [read_csv(tmp_path / name / "cases.csv") for name in ("again", "out")]
    assert all(a.items() < b.items() for a, b in zip(*tables, strict=True))  # Without calibration.
    shutil.copy(case / f"{name}_seg.nii.gz", tmp_path / f"out/predictions/{name}.nii.gz")
    assert command("evaluate", *stored_flags, f"--output={tmp_path}/again") == 0
    assert (
        read_summary(tmp_path / "again")["table"][0]["caveats"]
        == "generated phantom (1 of 1 cases)"
    )
