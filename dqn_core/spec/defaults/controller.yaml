# A PID with fixed gains and no network has nothing to learn. It is only run to be tried and exported.
- when: {controller.authority: [0]}
  unless: {controller.tune: true, stop: true}
  set:
    stop: {steps: 2_048}
