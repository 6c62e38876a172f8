"""Switching a model to Regard and back. PyTorch is imported only once one is passed in."""

from typing import TypeVar

Model = TypeVar("Model")


def enable(model: Model, backend: str | None = None, vision_backend: str | None = None) -> Model:
    """Run a model's attention on Regard, and return the same model. No other model changes.

    Args:
        model: A transformers model or tower, a `SentenceTransformer` or `CrossEncoder`, a diffusers
            model or pipeline, or any `torch.nn.Module` that calls `scaled_dot_product_attention`.
        backend: The backend to force outside vision layers, in place of `REGARD_BACKEND`.
        vision_backend: The backend to force in vision layers, in place of `REGARD_VISION_BACKEND`.

    Raises:
        TypeError: The model is none of those.
        ValueError: None of its attention can be served, or a backend is unknown or has no layer
            to run. The model is then as it was.
    """
    from regard._hosts import switch

    switch.on(model, backend, vision_backend)
    return model


def disable(model: Model) -> Model:
    """Give a model back the attention that it had before `enable`, and return it."""
    from regard._hosts import switch

    switch.off(model)
    return model
