"""The rows of the benchmark. To add some, write a function that yields them and name it in SUITES."""

from suites import commands, files, network, repositories, searches

SUITES = [
    files.filesystem,
    searches.content,
    searches.standard_library,
    repositories.git,
    repositories.serve,
    commands.shell,
    commands.broker,
    commands.projects,
    files.start,
    files.library,
    network.proxy,
    network.secret,
    network.relay,
]
