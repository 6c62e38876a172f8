"""Finds the encoders of sentence-transformers whose results at padding nobody reads."""

import sys

from torch import nn


def padded_encoders(model: nn.Module) -> list[nn.Module]:
    """The transformers models in it that may run on real tokens alone."""
    library = sys.modules.get("sentence_transformers")
    if library is None:
        return []
    # A `MultiVectorEncoder` is left out, since it expands its queries into their padding.
    kinds = library.SentenceTransformer, library.CrossEncoder, library.SparseEncoder
    owners = [module for module in model.modules() if isinstance(module, kinds)]
    return [
        part.auto_model
        for owner in owners
        for part in owner.modules()
        if isinstance(getattr(part, "auto_model", None), nn.Module)
        and getattr(part, "unpad_inputs", None) is not False
    ]
