"""From a download on disk to patches in memory, and back to label files."""
