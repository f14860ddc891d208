"""The report on a campaign's run: read from the store once, then written in each format."""
