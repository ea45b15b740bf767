"""Key-value stores with the interface of torch's.

`base` is what all kinds share, and `urls` opens one. Only `torch_store` and `rendezvous` import torch.
"""
