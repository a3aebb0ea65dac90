"""Migrations of stored data to the present format, so that every reader and `load_state` knows that format alone.

A migration runs in memory as a file is read, and leaves the file as it is. It changes nothing in data that has the
present format. A spec key that is merely new needs no migration, since a stored spec gets its default.
"""
