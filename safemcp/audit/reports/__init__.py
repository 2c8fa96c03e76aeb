"""From findings to an outcome, with waivers applied, and from that to text, JSON or SARIF."""
