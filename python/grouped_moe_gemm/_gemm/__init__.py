"""The four grouped GEMMs, a module each."""
