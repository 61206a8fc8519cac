"""Networks. They are plain PyTorch: no rank, device or checkpoint code."""
