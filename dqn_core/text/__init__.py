"""Showing a user's text safely, and saying what a misplaced file or object is."""
