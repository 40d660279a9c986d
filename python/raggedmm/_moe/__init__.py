"""The experts layer."""
