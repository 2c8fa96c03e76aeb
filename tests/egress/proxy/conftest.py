from proxy_harness import echo, hosts_file, stack, start, web

__all__ = ["echo", "hosts_file", "stack", "start", "web"]
