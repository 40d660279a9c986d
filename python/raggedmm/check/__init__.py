"""`raggedmm check`."""
