"""The parts of bench/sanitize.py. Load a back end before the modules that hold cases."""
