"""An H that is already a matrix."""
