"""The deployment audit behind `safemcp audit`. Private. It only reads: it starts nothing and connects to nothing.

`_discovery` finds files and hands each to its reader. Each folder imports only from those above it:

    model/    containers, host paths and findings
    syntax/   YAML, JSON, TOML, variables and command lines
    rules/    what is dangerous, and how much
    readers/  Compose, Kubernetes, clients' configurations and the other inputs
    reports/  waivers, the outcome and its formats
"""
