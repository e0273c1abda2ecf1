"""DICOM files: series, their MRI sequences, and anonymous case IDs."""
