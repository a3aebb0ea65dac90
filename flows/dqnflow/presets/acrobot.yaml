description: Swing a two-link arm above the bar.
env: {id: Acrobot-v1, count: 12}
eval: {episodes: 48}  # one slow swing-up moves a mean a lot, and fewer episodes would pick a lucky checkpoint
train: {epoch_steps: 18_000}
stop: {steps: 72_000}
