"""Whole matrix products: operand checks, the order along K, the epilogue and the choice of back end."""
