"""Tables, slice images and self-contained HTML reports."""

# By default a report has images of a tenth of its cases, within these limits.
MIN_IMAGE_COUNT, MAX_IMAGE_COUNT = 12, 48
