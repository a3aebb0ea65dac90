"""Reading recorded transitions into replay."""
