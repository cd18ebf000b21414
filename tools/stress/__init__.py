"""The parts of bench/stress.py. Load a back end before the modules that hold cases."""
