"""Headers, encodings and failed writes."""

import contextlib
import gzip
import os
import resource
import tracemalloc

import nibabel as nib
import numpy as np
import pytest
import SimpleITK
from support import LPS, read_csv, save, voxels

from brats_jax.data.formats import files, nifti
from brats_jax.data.grids import Grid
from brats_jax.data.layouts.discovery import find_cases
from brats_jax.data.parallel import map_cases
from brats_jax.data.scans import read_labels
from brats_jax.errors import UserError
from brats_jax.labels import RELEASES
from brats_jax.runtime import storage

NOISE = np.random.default_rng(0).integers(1000, size=(40, 30, 20), dtype=np.int16)
LATIN_1 = os.fsdecode(b"M\xfcller")


def write_reference(path):
    SimpleITK.WriteImage(SimpleITK.GetImageFromArray(NOISE.T), str(path))
    return path


@pytest.mark.parametrize("image_class", [nib.Nifti1Image, nib.Nifti2Image])
@pytest.mark.parametrize(("order", "stored"), [("<", "u1"), (">", "i2"), ("<", "f4")])
@pytest.mark.parametrize("name", ["a.nii", "a.nii.gz"])
def test_voxels_are_read_as_nibabel_reads_them(image_class, order, stored, name, tmp_path):
    image = image_class(NOISE / 7, LPS, image_class.header_class(endianness=order), dtype=stored)
    image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", b"x" * 1000))
    image.to_filename(path := tmp_path / name)
    np.testing.assert_array_equal(files.read_volume(path)[0][..., 0], voxels(path), strict=True)
    files.write_volume_like(path, NOISE, tmp_path / "b.nii.gz")
    np.testing.assert_array_equal(voxels(tmp_path / "b.nii.gz"), NOISE)


def test_no_more_is_inflated_than_the_header_declares(tmp_path):
    path = tmp_path / "a.nii.gz"
    path.write_bytes(gzip.compress(nib.Nifti1Image(NOISE, LPS).to_bytes() + bytes(30_000_000), 1))
    tracemalloc.start()
    array, _ = files.read_volume(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(array[..., 0], NOISE)
    assert peak < 5_000_000


@pytest.mark.parametrize(
    ("unit", "stored"), [("meter", 0.002), ("micron", 2000), ("mm", 2), ("meter", 2), ("micron", 2)]
)
def test_spacing_is_in_millimetres_whatever_the_unit(unit, stored, tmp_path):
    image = nib.Nifti1Image(NOISE, np.diag([stored, stored, stored, 1]))
    image.header.set_xyzt_units(unit, "sec")
    image.to_filename(tmp_path / "a.nii")
    files.write_volume_like(tmp_path / "a.nii", NOISE, tmp_path / "b.nii")
    for name in ("a.nii", "b.nii"):
        assert files.read_grid(tmp_path / name).spacing == pytest.approx((2, 2, 2))


@pytest.mark.parametrize("stored", ["u1", "i1", "i2"])
def test_labels_stored_with_a_scale(stored, tmp_path):
    indices, release = NOISE % 4, RELEASES["2021"]
    values = np.array(release.numbers, np.float32)[indices]
    nib.Nifti1Image(values, LPS, dtype=stored).to_filename(path := tmp_path / "a.nii")
    assert (voxels(path) != values).any()
    np.testing.assert_array_equal(read_labels(path, release, files.read_grid(path)).T, indices)


def test_one_interpolated_voxel_is_refused(tmp_path):
    values = (NOISE % 3).astype(np.float32)
    values[5, 5, 5] = 1.96
    path = save(tmp_path / "a.nii", values)
    with pytest.raises(UserError, match=r"1\.96, which are not whole"):
        read_labels(path, RELEASES["2021"], files.read_grid(path))


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_volumes_named_in_latin_1(suffix, tmp_path):
    path = tmp_path / LATIN_1 / f"{LATIN_1}_t1{suffix}"
    files.write_volume_like(write_reference(tmp_path / f".a{suffix}"), NOISE, path)
    (case,) = find_cases(tmp_path, "2021")
    assert (case.id, case.patient) == ("Müller", "müller")
    np.testing.assert_array_equal(files.read_volume(case.files[0])[0][..., 0], NOISE)


def test_tables_and_records_take_latin_1(tmp_path):
    storage.write_csv(tmp_path / "a.csv", ["case"], [{"case": LATIN_1}])
    assert read_csv(tmp_path / "a.csv") == [{"case": "Müller"}]
    storage.write_json(tmp_path / "a.json", [LATIN_1, "José"])
    assert storage.read_json(tmp_path / "a.json") == [LATIN_1, "José"]


@contextlib.contextmanager
def limit_file_size(size):
    """Makes writes fail part of the way through, as a full disk does."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("max_bytes", [0, 100, 10_000])
@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd", ".npy"])
def test_a_failed_write_names_its_path_and_cause(suffix, max_bytes, tmp_path):
    source = None if suffix == ".npy" else write_reference(tmp_path / f"a{suffix}")
    path = tmp_path / "out" / f"b{suffix}"

    def write():
        if source:
            files.write_volume_like(source, NOISE, path)
        else:
            with storage.write_atomically(path) as temporary_path:
                np.save(temporary_path, NOISE)

    with pytest.raises(UserError, match=f"{path}: File too large"), limit_file_size(max_bytes):
        write()
    assert not list(path.parent.iterdir())


def test_a_failed_write_is_not_a_case_error(phantoms, tmp_path):
    def write(case):
        storage.write_text(tmp_path / case.id, "prepared")

    with pytest.raises(UserError, match="Could not write"), limit_file_size(0):
        list(map_cases(write, find_cases(phantoms), "Preparing"))


def write_nifti_with_fields(path, **fields):
    """Writes `NOISE` with a 2 mm LPS qform, uncompressed, with `fields` unvalidated."""
    image = nib.Nifti1Image(NOISE, None)
    image.set_qform(LPS @ np.diag([2, 2, 2, 1]), 1)
    content = image.to_bytes()
    header = nib.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


@pytest.mark.parametrize(
    "fields",
    [
        {"scl_slope": 1, "scl_inter": np.nan},
        {"scl_slope": 2, "scl_inter": np.inf},
        {"scl_slope": np.nan, "scl_inter": 0},
        {"quatern_d": 1.0000003},
        {"quatern_d": 1.0001},
        {"dim": [4, *NOISE.shape, 0, 0, 0, 0]},
        {"pixdim": [0, 2, 2, 2, 0, 0, 0, 0]},
        {"sform_code": 1, "srow_x": 0, "srow_y": 0, "srow_z": 0},
    ],
    ids=str,
)
def test_nonconforming_headers_are_read_as_itk_reads_them(fields, tmp_path):
    path = write_nifti_with_fields(tmp_path / "a.nii", **fields)
    array, grid = files.read_volume(path)
    expected = SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))
    np.testing.assert_array_equal(array[..., 0], expected.T)
    np.testing.assert_allclose(grid.affine, np.diag([-2, -2, 2, 1]))
    files.write_volume_like(path, NOISE, tmp_path / "b.nii.gz")
    np.testing.assert_allclose(nib.load(tmp_path / "b.nii.gz").affine, grid.affine)


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"quatern_d": 1.5}, "norm 1.5"), ({"pixdim": [1, 2, 2, 0, 0, 0, 0, 0]}, "spacing of 0")],
)
def test_a_nifti_header_without_valid_geometry_is_refused(fields, message, tmp_path):
    with pytest.raises(UserError, match=rf"a\.nii .*{message}"):
        files.read_grid(write_nifti_with_fields(tmp_path / "a.nii", **fields))


@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("a.nii.gz", bytes),
        ("a.nii", gzip.compress),
        ("a.nii.gz", lambda content: gzip.compress(content) + bytes(512)),
        ("a.nii.gz", lambda content: gzip.compress(content) + b"\r\n"),
        ("a.nii.gz", lambda content: gzip.compress(content[:999]) + gzip.compress(content[999:])),
    ],
    ids=["uncompressed", "compressed", "padded", "trailing newline", "two members"],
)
def test_compression_follows_the_content(name, encode, tmp_path):
    (tmp_path / name).write_bytes(encode(nib.Nifti1Image(NOISE, LPS).to_bytes()))
    np.testing.assert_array_equal(files.read_volume(tmp_path / name)[0][..., 0], NOISE)


def write_text_header(directory, fields):
    """Writes `NOISE` as NRRD or, if `fields` are in its syntax, as MetaImage."""
    if ":" in fields:
        name, header = "a.nrrd", "NRRD0004\ntype: short\ndimension: 3\nsizes: 40 30 20\n"
        header += f"{fields}\nendian: little\nencoding: raw\n\n"
    else:
        name, header = "a.mha", "ObjectType = Image\nNDims = 3\nDimSize = 40 30 20\n"
        header += f"{fields}\nElementType = MET_SHORT\nElementDataFile = LOCAL\n"
    (directory / name).write_bytes(header.encode() + NOISE.tobytes("F"))
    return directory / name


def format_nrrd_space(spacing, unit):
    return (
        f"space: LPS\nspace directions: ({spacing},0,0) (0,{spacing},0) (0,0,{spacing})\n"
        f'space units: "{unit}" "{unit}" "{unit}"\nspace origin: (0,0,{5 * spacing})'
    )


@pytest.mark.parametrize(
    ("fields", "origin_mm"),
    [
        (format_nrrd_space(2, "mm"), 10),
        (format_nrrd_space(0.2, "cm"), 10),
        (format_nrrd_space(0.002, "m"), 10),
        (format_nrrd_space(2000, "microns"), 10),
        (format_nrrd_space(2000, "\N{MICRO SIGN}m"), 10),
        (format_nrrd_space(2, "m"), 10),
        ('spacings: 0.2 0.2 2\nunits: "cm" "cm" "mm"', 0),
        ("ElementSpacing = 0.2 0.2 0.2\nOffset = 0 0 1\nDistanceUnits = cm", 10),
    ],
)
def test_nrrd_and_metaimage_units_are_converted_and_written_back(fields, origin_mm, tmp_path):
    path = write_text_header(tmp_path, fields)
    files.write_volume_like(path, NOISE, output_path := path.with_stem("b"))
    expected = nib.affines.from_matvec(np.diag([-2, -2, 2]), [0, 0, origin_mm])
    for array, grid in map(files.read_volume, (path, output_path)):
        np.testing.assert_array_equal(array[..., 0], NOISE)
        np.testing.assert_allclose(grid.affine, expected, rtol=1e-6)
    assert SimpleITK.ReadImage(output_path).GetSpacing() == SimpleITK.ReadImage(path).GetSpacing()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (format_nrrd_space(1, "pixel"), "length unit"),
        ("content: scan", "no spacing"),
        ("Offset = 0 0 0", "no spacing"),
    ],
)
def test_an_unknown_spacing_is_refused(fields, message, tmp_path):
    with pytest.raises(UserError, match=message):
        files.read_grid(write_text_header(tmp_path, fields))


@pytest.mark.parametrize(("shear", "qform_code"), [(0, 1), (0.3, 0)])
def test_a_written_qform_never_contradicts_the_sform(shear, qform_code, tmp_path):
    affine = LPS + shear * np.eye(4, k=1) * [0, 0, 1, 0]
    nifti.write_volume(NOISE, Grid(NOISE.shape, affine), tmp_path / "a.nii")
    image = nib.load(tmp_path / "a.nii")
    assert image.header["qform_code"] == qform_code
    np.testing.assert_allclose(image.affine, affine)


def test_a_slicer_ground_truth_is_read_by_segment_name(tmp_path):
    image = SimpleITK.GetImageFromArray((NOISE % 3).astype(np.uint8).T)
    for index, name in enumerate(["Enhancing tumor", "Edema"]):
        for key, value in {"Name": name, "Layer": 0, "LabelValue": index + 1}.items():
            image.SetMetaData(f"Segment{index}_{key}", str(value))
    SimpleITK.WriteImage(image, path := tmp_path / "a.seg.nrrd")
    labels = read_labels(path, RELEASES["2021"], files.read_grid(path))
    np.testing.assert_array_equal(labels.T, np.array([0, 3, 1])[NOISE % 3])
