"""Image decoding that training and the service share. Importing this package loads no NumPy."""
