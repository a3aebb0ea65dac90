extends: cartpole
agent:
  kind: "mellowmax:Mellowmax"
  options: {omega: 10}
  double: false
