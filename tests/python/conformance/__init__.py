"""One suite for every registered backend, driven by the capabilities that it declares.

It is installed with Regard, as `regard._conformance`, for `regard check BACKEND`. A case that a
backend's capabilities do not cover passes only if forcing that backend raises `Unsupported` with
the right reasons.
"""
