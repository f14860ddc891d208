"""Searching shapes and values for a failure, and keeping it as a small case that replays."""
