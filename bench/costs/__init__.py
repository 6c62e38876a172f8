"""Timing the candidates of the GPU backends, and fitting their costs."""
