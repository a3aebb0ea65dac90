# Learning from sequences. A batch needs several of them, since the steps of one are much alike.
- when: {network.recurrent: true}
  set:
    network: {hidden: [128, 128]}
    train: {batch_size: 256}
