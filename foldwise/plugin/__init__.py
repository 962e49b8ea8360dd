"""Foldwise as a backend of unmodified ggml programs. `docs/backend.md` follows a graph through it."""
