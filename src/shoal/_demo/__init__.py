"""`shoal demo`: a small GPT on shoal and on gloo, trained under DDP and FSDP2, and run under tensor parallelism."""
