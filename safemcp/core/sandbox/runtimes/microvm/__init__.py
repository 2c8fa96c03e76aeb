"""Commands on a guest kernel. runtime.py opens with how the parts fit."""
