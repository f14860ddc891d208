"""Showing that a contract would notice: on a catalogue of faults, and on edits of a kernel."""
