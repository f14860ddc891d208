"""An operation made from a torch reference and one example call. Importing any module here imports torch."""
