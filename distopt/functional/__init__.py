"""Optimizers that are handed their gradients: state and arithmetic, with no communication."""
