"""One suite for every registered backend, driven by the capabilities that it declares.

`pytest tests/python/conformance -k hopper` tests one backend. A case that a backend's capabilities
do not cover passes only if forcing that backend raises `Unsupported` with the right reasons.
"""
