"""What the tests share: real processes, hosts and servers."""
