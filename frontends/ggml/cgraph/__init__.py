"""Graphs that a loaded ggml has built. They go through the same builder as any other."""
