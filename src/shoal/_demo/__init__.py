"""`shoal demo`: a small GPT, trained with DDP on shoal and on gloo."""
