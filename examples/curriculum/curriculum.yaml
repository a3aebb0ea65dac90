# dqnflow train examples/curriculum/curriculum.yaml --name pendulum
description: Swing a pendulum up in weak gravity and then in full, test it on a grid, and ship it if it passes.
extends: pendulum-sac
env: {kwargs: {g: 10}}
eval: {episodes: 24}
train: {epoch_steps: 4_000}
replay: {capacity: 10_000}  # so that the easy plant's transitions leave the window
optimizer: {lr_scale: {after: 20_000, steps: 12_000}}
stop: {steps: null}  # not the preset's: the phases say when
pipeline:
  prefill: {task: prefill}
  easy:
    task: train_epoch
    needs: [prefill]
    set: {env.kwargs.g: 5}
    until: {eval_return: -150, steps: 16_000}
  hard: {task: train_epoch, needs: [easy], until: {steps: 24_000}}
  evaluate: {task: evaluate, needs: [easy, hard]}
  trial:
    task: evaluate
    at: end
    needs: [hard]
    for_each: {env.kwargs.g: [9, 9.5, 10], eval.epsilon: [0, 0.02]}
    with: {checkpoint: best}
  export: {task: export, at: end, needs: [trial], when: "trial.return_mean > -300"}
  register: {task: register, at: end, needs: [export], with: {name: pendulum}}
  gif: {task: render_gif, at: end, needs: [hard], with: {checkpoint: best}}
  report: {task: report, at: end, needs: [evaluate]}
