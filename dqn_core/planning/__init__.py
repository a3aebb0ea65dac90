"""What is checked and estimated before a run exists, or before it goes on."""
