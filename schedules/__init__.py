"""How each target computes each kind of kernel."""
