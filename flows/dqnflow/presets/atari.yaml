description: Our best recipe for Atari on a CPU, which is the default for any game. Set env.id to another.
env:
  id: ALE/Pong-v5
  count: 16
  stack: 4
  pixels: {size: [68, 68]}
