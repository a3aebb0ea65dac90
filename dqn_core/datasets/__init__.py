"""Reading recorded transitions into replay.

`sources` opens a file as a `DataTable`, `layout` decides which columns to read, and `recording` makes transitions.
"""
