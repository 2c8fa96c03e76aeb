"""What runs inside the guest. The host trusts none of it."""
