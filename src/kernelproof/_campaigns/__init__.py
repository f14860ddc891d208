"""Campaigns: runs that are stored as they go, and that rotate through a bank."""
