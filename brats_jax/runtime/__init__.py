"""Processes, devices, signals, threads and files: what every command runs on."""
