"""Readers of the files that users hold, a module for each format. Each loads on first use."""

lazy from fipsdask.readers.footprint_files.operator import footprints
lazy from fipsdask.readers.gridded.fields import flux
lazy from fipsdask.readers.gridded.masks import regions
lazy from fipsdask.readers.imi_problem import imi
lazy from fipsdask.readers.matrix_files.assembled import operator
lazy from fipsdask.readers.observation_files.formats import observations

__all__ = ["flux", "footprints", "imi", "observations", "operator", "regions"]
