"""The native modules, built from csrc. They take pointers and lengths, and know nothing of torch."""
