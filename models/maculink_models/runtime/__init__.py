"""Bundles, and the engines that run their networks. CPU inference does not import torch."""
