"""A trained policy and its file, and what is done with one: evaluating, rendering and exporting."""
