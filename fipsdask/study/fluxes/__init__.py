"""Inventories, the sectors that adjust them, and what a state means in emissions."""
