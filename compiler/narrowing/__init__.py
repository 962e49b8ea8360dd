"""Layers in narrower arithmetic than their model was written in. Only tuning within an error asks for that."""
