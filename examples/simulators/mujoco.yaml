description: Balance MuJoCo's pole with SAC. It needs `pip install "gymnasium[mujoco]"`.
env: {id: InvertedPendulum-v5}
