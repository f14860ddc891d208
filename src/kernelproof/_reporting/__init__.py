"""Reports on a campaign's run or on a single run. Each is gathered once, and written in each format."""
