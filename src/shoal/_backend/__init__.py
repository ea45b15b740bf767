"""The torch.distributed process group. Start reading at group.py."""
