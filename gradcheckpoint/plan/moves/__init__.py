"""The ways to lower a peak. Each is one file, behind the interface in ``move.py``."""
