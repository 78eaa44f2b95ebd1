"""NumPy and SciPy on one tile, block or panel: no Dask, Zarr or labels."""
