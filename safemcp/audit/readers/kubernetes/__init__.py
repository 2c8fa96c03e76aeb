"""Kubernetes manifests. `_reader` goes through the objects, and `_pods` finds the containers in each."""
