"""Loading, packing, attention and the LM head."""
