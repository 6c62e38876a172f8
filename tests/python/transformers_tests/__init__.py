"""Tests of regard.transformers."""
