"""What lies between the public functions and the extension."""
