"""Training and evaluation of the fundus networks. Needs the extra `train`."""
