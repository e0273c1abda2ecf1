"""Generates raw scans with known geometry, independently of the code that prepares them."""

import nibabel as nib
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import uid
from scipy import ndimage
from scipy.spatial.transform import Rotation

from brats_jax.labels import SEQUENCES

SHAPE, SPACING_MM = (64, 84, 64), 3.0
AFFINE = nib.affines.from_matvec(SPACING_MM * np.eye(3), -SPACING_MM * (np.array(SHAPE) - 1) / 2)
POSITIONS = nib.affines.apply_affine(AFFINE, np.indices(SHAPE).transpose(1, 2, 3, 0))
RAS_TO_LPS = np.array([-1.0, -1, 1])
TUMOUR_CENTRE = np.array([28.0, 20, 12])
IDENTIFIERS = {
    "PatientName": "Quenneville^Odalys",
    "PatientID": "QX7731902",
    "PatientBirthDate": "19570314",
    "StudyDate": "20240617",
    "StudyInstanceUID": "1.2.826.0.1.3680043.8.498.55501234",
}


def compute_radius(semi_axes=(62, 78, 58), centre=0):
    """Returns each voxel's ellipsoidal radius, which by default is 1 on the brain's surface."""
    return np.linalg.norm((POSITIONS - centre) / semi_axes, axis=-1)


def make_subject(seed, *, has_skull=False, tumour=TUMOUR_CENTRE, ventricle=(8, 28, 10)):
    """Returns each sequence, and the labels of release 2021. The skull comes with a nose."""
    rng, radius = np.random.default_rng(seed), compute_radius()
    folds = ndimage.gaussian_filter(rng.normal(size=SHAPE), 1.2)
    folds = np.tanh(folds / folds.std())
    labels = np.select([compute_radius(12, tumour) < 1, compute_radius(22, tumour) < 1], [4, 2])
    tissues = [compute_radius(ventricle) < 1, labels == 2, labels == 4]
    contrasts = {"flair": (0.1, 0.4, 1.7, 1.5), "t1": (-0.2, 0.4, 0.85, 0.85)}
    contrasts |= {"t1ce": (-0.15, 0.4, 0.9, 1.9), "t2": (0.25, 2.2, 1.6, 1.4)}
    images = {}
    for name, (cortex, *levels) in contrasts.items():
        image = np.select(tissues, levels, 1 + cortex * folds) * (radius < 1)
        if has_skull:
            nose = compute_radius((9, 30, 14), (0, 88, -25)) < 1
            image = np.select([radius < 1, radius < 1.12, radius < 1.27], [image, 0.1, 1.5])
            image[nose & (radius >= 1.27)] = 9
            image += rng.uniform(0.01, 0.05, SHAPE)
        images[name] = 500 * image
    return {name: images[name] for name in SEQUENCES}, labels


def make_motion(degrees=(0, 0, 0), shift_mm=(0, 0, 0), centre=(0, 0, 0)):
    """Returns the 4x4 matrix of a rotation vector about `centre`, followed by a shift."""
    rotation = Rotation.from_rotvec(degrees, degrees=True).as_matrix()
    return nib.affines.from_matvec(rotation, np.add(centre, shift_mm) - rotation @ centre)


def acquire_scan(
    array,
    motion,
    *,
    slice_axis=2,
    thickness_mm=3.0,
    pixel_mm=3.0,
    tilt=(0, 0, 0),
    extent_mm=(190, 250, 180),
    source_affine=AFFINE,
    order=1,
):
    """Returns the voxels and the affine of a stack of slices through `array` after `motion`."""
    axes = [axis for axis in range(3) if axis != slice_axis] + [slice_axis]
    spacing = np.array([pixel_mm, pixel_mm, thickness_mm])
    shape = np.ceil(np.broadcast_to(extent_mm, 3)[axes] / spacing).astype(int)
    matrix = make_motion(tilt)[:3, axes] * spacing
    centre = nib.affines.apply_affine(motion @ source_affine, (np.array(array.shape) - 1) / 2)
    affine = nib.affines.from_matvec(matrix, centre - matrix @ (shape - 1) / 2)
    to_source = np.linalg.inv(motion @ source_affine) @ affine
    layers = [
        ndimage.affine_transform(
            array, to_source @ make_motion(shift_mm=(0, 0, depth)), output_shape=shape, order=order
        )
        for depth in ((-0.25, 0.25) if order else (0,))
    ]
    return np.mean(layers, 0, np.float32), affine


def measure_transform_error(transform_path, expected, points):
    """Returns the mean distance in mm between RAS `points` under a file and under a matrix."""
    transform = sitk.ReadTransform(str(transform_path))
    actual = np.array([transform.TransformPoint(p) for p in points * RAS_TO_LPS]) * RAS_TO_LPS
    return np.linalg.norm(actual - nib.affines.apply_affine(expected, points), axis=1).mean()


def compute_centroid(path, label_values):
    """Returns the RAS centroid of `label_values` in a NIfTI file."""
    image = nib.load(path)
    inside = np.isin(np.asanyarray(image.dataobj), label_values)
    return nib.affines.apply_affine(image.affine, np.argwhere(inside).mean(0))


def make_dataset(**tags):
    """Returns a pydicom data set with those `tags` that are not None."""
    dataset = pydicom.Dataset()
    dataset.update({keyword: value for keyword, value in tags.items() if value is not None})
    return dataset


def write_dicom(directory, array, affine, number, description, *, edit=None, **tags):
    """Writes a classic series in shuffled order. `edit(dataset, index)` can change each slice."""
    directory.mkdir(parents=True, exist_ok=True)
    paths = []
    for index, name in enumerate(np.random.default_rng(0).permutation(array.shape[2])):
        slice_tags = _get_geometry(affine, index) | {"InstanceNumber": int(name)} | tags
        dataset = _make_image(array[..., index], number, description, slice_tags)
        if edit:
            edit(dataset, index)
        paths.append(directory / f"IM{number}_{name}")
        dataset.save_as(paths[-1], enforce_file_format=True)
    return paths


def write_enhanced_dicom(path, arrays_by_echo_ms, affine, repetition_ms):
    """Writes one multi-frame file, in which the echoes are interleaved."""
    frames, groups = [], []
    for index in reversed(range(next(iter(arrays_by_echo_ms.values())).shape[2])):
        geometry = _get_geometry(affine, index)
        position = make_dataset(ImagePositionPatient=geometry["ImagePositionPatient"])
        for echo_ms, array in arrays_by_echo_ms.items():
            echo = make_dataset(EffectiveEchoTime=echo_ms)
            groups.append(make_dataset(PlanePositionSequence=[position], MREchoSequence=[echo]))
            frames.append(array[..., index])
    orientation = make_dataset(ImageOrientationPatient=geometry["ImageOrientationPatient"])
    shared = make_dataset(
        PlaneOrientationSequence=[orientation],
        PixelMeasuresSequence=[make_dataset(PixelSpacing=geometry["PixelSpacing"])],
        PixelValueTransformationSequence=[make_dataset(RescaleSlope=2, RescaleIntercept=0)],
        MRTimingAndRelatedParametersSequence=[make_dataset(RepetitionTime=repetition_ms)],
    )
    tags = {
        "SOPClassUID": uid.EnhancedMRImageStorage,
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": groups,
    }
    dataset = _make_image(np.stack(frames, -1), 1, "", tags)
    dataset.save_as(path, enforce_file_format=True)
    return dataset


def _get_geometry(affine, index):
    lps, spacing = affine[:3] * RAS_TO_LPS[:, None], nib.affines.voxel_sizes(affine)
    geometry = {
        "ImagePositionPatient": lps @ [0, 0, index, 1],
        "ImageOrientationPatient": (lps[:, :2] / spacing[:2]).T.ravel(),
        "PixelSpacing": spacing[1::-1],
    }
    # Siemens writes exponents with three digits.
    return {
        keyword: [f"{v:.6f}" if v else "1e-016" for v in values]
        for keyword, values in geometry.items()
    }


def _make_image(pixels, number, description, tags):
    tags = IDENTIFIERS | tags
    defaults = {
        "SOPClassUID": uid.MRImageStorage,
        "ImageType": ["ORIGINAL", "PRIMARY"],
        "Modality": "MR",
        "SeriesDescription": description,
        "SeriesInstanceUID": f"{tags['StudyInstanceUID']}.{number}",
        "SeriesNumber": number,
    }
    dataset = make_dataset(**defaults | tags)
    interpretation = tags.get("PhotometricInterpretation", "MONOCHROME2")
    dataset.set_pixel_data(np.rint(pixels.T).astype(np.int16, order="C"), interpretation, 16)
    return dataset
