"""The parts of stress.py and sanitize.py. Load a back end before the modules that hold cases."""
