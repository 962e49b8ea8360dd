"""How each kind of kernel becomes loops, per target."""
