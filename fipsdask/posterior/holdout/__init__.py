"""Cross-validation: how well the other observations predict each group of them."""
