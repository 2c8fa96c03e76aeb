"""The commands' HOME: where it is kept, and what of the user's set-up is put in it. Private.

Start with table.py, which lists all that is carried. prepare.py is the way in.
"""
