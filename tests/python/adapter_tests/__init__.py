"""The adapters for GPU libraries, beyond the conformance suite that each runs on a GPU."""
