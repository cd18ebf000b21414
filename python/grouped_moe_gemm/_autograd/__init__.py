"""The router's and the layer's gradients, their way through `torch.func`, and their absence."""
