"""The layer over experts that are separate `nn.Linear` modules, for `compat`."""
