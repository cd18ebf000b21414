"""The gradients of the router and the layer, and the mark of a result that has none."""
