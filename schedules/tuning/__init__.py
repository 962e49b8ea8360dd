"""The search for the fastest knobs of each kernel, on any target. `tuner.py` has the whole run."""
