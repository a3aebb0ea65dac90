"""A pipeline's stages: their graph, schedule, queue, gates and records."""
