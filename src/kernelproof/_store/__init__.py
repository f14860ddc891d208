"""The store of campaigns: one SQLite file."""
