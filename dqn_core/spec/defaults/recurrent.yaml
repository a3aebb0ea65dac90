# Learning from sequences. The steps of one are much alike, so a batch needs several, and there are fewer batches.
- when: {network.recurrent: true}
  set:
    network: {hidden: [128, 128]}
    train: {batch_size: 256, steps_per_update: 4}
- when: {network.recurrent: true, actions: discrete}
  set:
    train: {steps_per_update: 8}
- when: {network.recurrent: true, images: true}
  set:
    train: {steps_per_update: 32}
