"""Modules for other packages. Each imports its package only when it is used."""
