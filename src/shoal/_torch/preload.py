"""What the launcher's fork server imports in advance, so that a replacement starts quickly."""


def preload() -> None:
    """Every optimizer imports this, and it takes as long as torch itself."""
    import torch._dynamo  # noqa: F401
