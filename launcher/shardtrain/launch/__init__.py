"""Starts or joins ranks, and supervises them."""
