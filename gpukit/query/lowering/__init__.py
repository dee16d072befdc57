"""Turns a query's row-wise nodes into kernel code."""
