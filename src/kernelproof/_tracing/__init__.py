"""Tracing a plain torch function onto a tape. Importing any module here imports torch."""
