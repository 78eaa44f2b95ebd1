"""Readers of the files that users hold, a module for each format."""
