"""Transforms of whole batches, made of torch ops."""
