- set:
    agent:
      sac: {initial_temperature: 0.02}
