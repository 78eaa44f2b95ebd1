"""Fields on a grid: inventories, maps of regions and boundary values."""
