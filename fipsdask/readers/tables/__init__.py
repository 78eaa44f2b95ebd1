"""Tables of text, as people and instruments write them."""
