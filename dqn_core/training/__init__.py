"""The training loop and its parts. Start reading at `Trainer.run`."""
