"""Showing that a contract catches faults: those of a catalogue, and edits of a user's kernel."""
