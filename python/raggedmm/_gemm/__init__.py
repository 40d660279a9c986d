"""The grouped products."""
