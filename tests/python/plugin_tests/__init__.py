"""Backends and platforms from outside the library."""
