"""Footprints, with a module for each transport model. `catalog` tells them apart, and all give `Layers`."""
