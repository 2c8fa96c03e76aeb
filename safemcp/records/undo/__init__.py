"""Undo: what each call changed, kept so that it can be taken back. Private. docs/undo.md gives the format.

Read in this order: states.py, difference.py, change.py, journal.py, recording.py, history.py, plan.py, restore.py.
"""
