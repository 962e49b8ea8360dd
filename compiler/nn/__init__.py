"""Neural-network functions written over the core ops, and shared by all frontends. Import each from its module."""
