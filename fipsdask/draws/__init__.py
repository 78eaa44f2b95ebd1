"""Lazy draws, and the last stage that reduces them."""
