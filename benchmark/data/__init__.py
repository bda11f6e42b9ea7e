"""Datasets: their readers, their names, and their images as tensors."""
