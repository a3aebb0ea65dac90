# What a network sees of a simulator's pictures, and the rules by which Atari is played.
- when: {picture: true}
  unless: {network.module: true, network.recurrent: true}
  set:
    env: {stack: 4}  # one frame shows no motion
- when: {frames: true}
  unless: {network.module: true, network.conv: true, imports: true}  # each is made for frames of their present size
  set:
    env:
      pixels: {size: [68, 68], grayscale: false}
- when: {frames: true, atari: true}
  unless: {network.module: true, imports: true}
  set:
    env:
      pixels: {size: [68, 68], grayscale: true}
- when: {images: true}
  unless: {network.module: true}
  set:
    network:
      conv:
        - {channels: 16, kernel: 8, stride: 4}
        - {channels: 32, kernel: 4, stride: 2}
        - {channels: 32, kernel: 3, stride: 1}
      hidden: [256]
      pixel_offset: 32
      pixel_scale: 128
      motion_scale: 32
- when: {images: true, atari: true}
  set:
    env:
      count: 16
      workers: auto  # the emulator holds the GIL, which would stall the updates
      atari: {fire: true}
    agent: {life_loss: true}
    eval: {episodes: 8, epsilon: 0.05, max_episode_steps: 27_000, q_states: 3_200}
    gif: {stride: 2, fps: 20}
    stop: {steps: 2_500_000}
- when: {images: true, atari: true}
  unless: {agent.clip_rewards: [false]}  # a game's own points are scaled like any other rewards
  set:
    agent: {clip_rewards: true, return_scale: null}
