"""`safemcp wrap` and `unwrap`: rewriting a client's configuration. Private.

The audit's readers find the servers. Only an entry's command and the front of its arguments are then edited, so the
rest of the file, with its secrets, is never written anew or copied.

    _config_file   bytes to text and back, and replacing the file
    _server        one entry, and why it may be left alone
    _paths, _registries, _needs, _proposal    the flags that an entry is given
    _record        what unwrap needs in order to restore the spelling
    _edits         the changes to the text, in each syntax
    _rewrite       the two commands
    _diff          what --dry-run shows
"""
