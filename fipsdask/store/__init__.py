"""The Zarr layouts of problems and posteriors. No other code knows them; docs/store.md describes them."""
