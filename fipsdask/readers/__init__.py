"""Readers of the files that users hold, a module for each format."""

from fipsdask.readers.assembled import operator
from fipsdask.readers.fields import flux
from fipsdask.readers.footprints import footprints
from fipsdask.readers.imi import imi
from fipsdask.readers.masks import regions
from fipsdask.readers.observations import observations

__all__ = ["flux", "footprints", "imi", "observations", "operator", "regions"]
