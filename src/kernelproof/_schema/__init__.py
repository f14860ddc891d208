"""What is promised: the schema of a contract, and how its files are read."""
