"""The stages as functions, a file each."""
