"""The `prepare` command: registration, skull stripping and resampling of raw scans."""
