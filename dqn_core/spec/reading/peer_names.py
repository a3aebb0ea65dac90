"""What other libraries call our keys: Stable-Baselines3 and rl-zoo, CleanRL, RLlib, Tianshou and MATLAB's toolbox."""

from typing import NamedTuple


class Counterpart(NamedTuple):
    """The keys of ours that do the work of another library's setting."""

    names: str
    """The other libraries' names, with spaces between them."""
    keys: str
    """Our keys, with spaces between them. It is empty if none does the same."""
    note: str = ""
    """How the value differs, or why there is no key."""
    kinds: str = ""
    """The values of `agent.kind` for which it holds, if not all."""


_ACTOR_CRITICS = "ddpg td3 sac"
_OFF_POLICY = "dqn ddpg td3 sac"
_SIGMA = "agent.noise.sigma.start agent.noise.sigma.end"
_TEMPERATURE = "agent.sac.initial_temperature agent.sac.learn_temperature"
_TARGET_PERIOD = (
    "target_update_interval target_network_frequency target_network_update_freq target_update_freq "
    "TargetUpdateFrequency"
)
_RHYTHM = "train.steps_per_update train.round_steps"

COUNTERPARTS = (
    Counterpart("env_id env_name environment", "env.id"),
    Counterpart("env_kwargs env_config", "env.kwargs"),
    Counterpart("n_envs num_envs training_num", "env.count"),
    Counterpart("num_envs_per_env_runner num_envs_per_worker", "env.count", "It counts those of all workers."),
    Counterpart("num_env_runners num_rollout_workers num_workers", "env.workers"),
    Counterpart("UseParallel", "env.count env.workers", "Both are numbers, or auto."),
    Counterpart("env_wrapper wrapper_class", "env.wrappers", "In place of AtariWrapper, extend the preset atari-zoo."),
    Counterpart("frame_stack frames_stack n_stack stack_num", "env.stack"),
    Counterpart("horizon MaxStepsPerEpisode", "env.max_episode_steps"),
    Counterpart("cuda num_gpus UseDevice", "device", "It is auto, cpu, cuda, cuda:N or mps."),
    Counterpart("compile torch_compile", "", "Leave it out: updates are compiled without it, as train.kernels says."),
    Counterpart("policy", "", "Leave it out: the observations decide the kind of network."),
    Counterpart("policy_kwargs model model_config", "network"),
    Counterpart("net_arch hidden_sizes hiddens fcnet_hiddens NumHiddenUnit", "network.hidden", "It is one list."),
    Counterpart("use_lstm use_rnn UseRNN", "network.recurrent", "`{}` turns it on, and it is a GRU."),
    Counterpart("lstm_hidden_size lstm_cell_size", "network.recurrent.size"),
    Counterpart("max_seq_len SequenceLength", "train.sequence_length"),
    Counterpart("burn_in_len", "train.burn_in"),
    Counterpart("activation_fn fcnet_activation", "network.activation"),
    Counterpart("conv_filters", "network.conv"),
    Counterpart("features_extractor_class custom_model", "network.module"),
    Counterpart("normalize_images", "network.pixel_scale", "It is 255 for true, and 1 for false."),
    Counterpart("features_extractor_kwargs", "network.kwargs"),
    Counterpart(
        "normalize norm_obs obs_norm observation_filter",
        "network.normalize",
        "Write 'running' to standardise the observations as they come.",
    ),
    Counterpart("norm_reward rew_norm reward_normalization", "agent.return_scale", "It is a number, or null for off."),
    Counterpart("n_critics", "agent.critics", kinds=_ACTOR_CRITICS),
    Counterpart("noisy sigma0 noisy_std", "network.noisy", "It is σ₀, such as 0.5.", "dqn"),
    Counterpart("algo algorithm", "agent.kind"),
    Counterpart("gamma discount discount_factor", "agent.gamma"),
    Counterpart("estimation_step NumStepsToLookAhead", "agent.n_step"),
    Counterpart("n_steps", "agent.n_step", kinds=_OFF_POLICY),
    Counterpart("n_steps num_steps ExperienceHorizon", "train.round_steps", "It is that times env.count.", "ppo"),
    Counterpart("double_q is_double UseDoubleDQN", "agent.double", kinds="dqn"),
    Counterpart("n_atoms num_atoms", "agent.atoms agent.loss", "Set the loss to c51.", "dqn"),
    Counterpart("n_quantiles num_quantiles", "agent.atoms agent.loss", "Set the loss to quantile.", "dqn"),
    Counterpart(_TARGET_PERIOD, "agent.target.period", "It is in steps, not updates.", "dqn"),
    Counterpart(_TARGET_PERIOD, "agent.td3.policy_delay", "The targets move whenever the actor does.", "td3"),
    Counterpart(
        _TARGET_PERIOD,
        "agent.target.tau",
        "The target moves at every update, so divide tau by this interval.",
        "ddpg sac",
    ),
    Counterpart("tau TargetSmoothFactor", "agent.target.tau", kinds=_ACTOR_CRITICS),
    Counterpart(
        "tau TargetSmoothFactor",
        "agent.target.tau agent.target.kind",
        "Set the kind to soft, and the target moves at every update. A tau of 1 is the kind hard.",
        "dqn",
    ),
    Counterpart("polyak", "agent.target.tau", "It is 1 − polyak, and applies when agent.target.kind is soft."),
    Counterpart("exploration_config EpsilonGreedyExploration", "agent.epsilon", kinds="dqn"),
    Counterpart("exploration_initial_eps start_e initial_epsilon", "agent.epsilon.start", kinds="dqn"),
    Counterpart(
        "exploration_final_eps end_e final_epsilon eps_train_final EpsilonMin", "agent.epsilon.end", kinds="dqn"
    ),
    Counterpart("eps_train", "agent.epsilon.start agent.epsilon.end", "For a constant ε, set both to it.", "dqn"),
    Counterpart("epsilon_timesteps", "agent.epsilon.steps", kinds="dqn"),
    Counterpart("exploration_fraction", "agent.epsilon.steps", "It is that fraction times stop.steps.", "dqn"),
    Counterpart(
        "EpsilonDecay",
        "agent.epsilon.steps agent.epsilon.shape",
        "Set the shape to exponential, and the steps to ln(end / start) / ln(1 − decay).",
        "dqn",
    ),
    Counterpart("exploration_config action_noise NoiseOptions ExplorationModel", "agent.noise", kinds="ddpg td3"),
    Counterpart(
        "noise_type",
        "agent.noise.kind",
        "It is gaussian or ou. Stable-Baselines3's Ornstein-Uhlenbeck noise has an agent.noise.dt of 0.01.",
        "ddpg td3",
    ),
    Counterpart(
        "noise_std exploration_noise StandardDeviation",
        _SIGMA,
        "For constant noise, set both to it, in half-widths of the action's range.",
        "ddpg td3",
    ),
    Counterpart("policy_frequency update_actor_freq PolicyUpdateFrequency", "agent.td3.policy_delay", kinds="td3"),
    Counterpart("target_policy_noise policy_noise", "agent.td3.target_noise", kinds="td3"),
    Counterpart("TargetPolicySmoothModel", "agent.td3.target_noise agent.td3.target_noise_clip", kinds="td3"),
    Counterpart("noise_clip", "agent.td3.target_noise_clip", kinds="td3"),
    Counterpart("EntropyWeightOptions", "agent.sac", kinds="sac"),
    Counterpart(
        "ent_coef alpha",
        _TEMPERATURE,
        "To keep it at a number, set the first to that and the second to false. Learning it ('auto') is the default.",
        "sac",
    ),
    Counterpart("initial_alpha EntropyWeight", "agent.sac.initial_temperature", kinds="sac"),
    Counterpart("autotune auto_alpha", "agent.sac.learn_temperature", kinds="sac"),
    Counterpart("target_entropy", "agent.sac.target_entropy", "For 'auto', leave it out.", "sac"),
    Counterpart("alpha_lr", "actor_optimizer.lr", "The temperature learns at the actor's rate.", "sac"),
    Counterpart("optimizer_kwargs CriticOptimizerOptions", "optimizer"),
    Counterpart("optimizer_class", "optimizer.kind"),
    Counterpart("learning_rate LearnRate", "optimizer.lr"),
    Counterpart("q_lr critic_lr", "optimizer.lr", "An actor takes it too, unless actor_optimizer.lr is set."),
    Counterpart("lr_schedule anneal_lr", "optimizer.lr_scale", "It is a factor, such as {end: 0, steps: 100_000}."),
    Counterpart("adam_epsilon", "optimizer.eps"),
    Counterpart("L2RegularizationFactor", "optimizer.weight_decay"),
    Counterpart("grad_clip GradientThreshold", "optimizer.max_grad_norm"),
    Counterpart("ActorOptimizerOptions", "actor_optimizer", kinds=_ACTOR_CRITICS),
    Counterpart("policy_lr actor_lr", "actor_optimizer.lr", kinds=_ACTOR_CRITICS),
    Counterpart("replay_buffer_config replay_buffer_kwargs", "replay"),
    Counterpart("buffer_size replay_size ExperienceBufferLength", "replay.capacity"),
    Counterpart(
        "learning_starts start_timesteps num_steps_sampled_before_learning_starts NumWarmStartSteps", "replay.prefill"
    ),
    Counterpart("prioritized_replay", "replay.prioritized", "Write {} to turn it on."),
    Counterpart("prioritized_replay_alpha", "replay.prioritized.alpha"),
    Counterpart("prioritized_replay_beta", "replay.prioritized.beta.start", "It rises to replay.prioritized.beta.end."),
    Counterpart("optimize_memory_usage", "", "Leave it out: replay stores each observation once."),
    Counterpart("handle_timeout_termination", "", "Leave it out: a time limit is never taken for a terminal state."),
    Counterpart("sgd_minibatch_size MiniBatchSize", "train.batch_size"),
    Counterpart("train_batch_size", "train.batch_size", kinds=_OFF_POLICY),
    Counterpart("train_batch_size", "train.round_steps", kinds="ppo"),
    Counterpart("train_frequency", "train.steps_per_update"),
    Counterpart(
        "train_freq gradient_steps",
        _RHYTHM,
        "They are train_freq × n_envs / gradient_steps (1 if that is −1), and train_freq × n_envs.",
    ),
    Counterpart("update_per_step", "train.steps_per_update", "It is 1 / update_per_step."),
    Counterpart("training_intensity", "train.steps_per_update", "It is the batch size / training_intensity."),
    Counterpart(
        "step_per_collect rollout_fragment_length LearningFrequency",
        "train.round_steps",
        "It counts the steps of all environments.",
    ),
    Counterpart(
        "eval_freq evaluation_interval step_per_epoch EvaluationFrequency",
        "train.epoch_steps",
        "It is the steps of all environments between two evaluations.",
    ),
    Counterpart("log_interval", "train.log_every", "It is in steps, not episodes."),
    Counterpart("n_eval_episodes eval_episodes evaluation_duration episode_per_test test_num", "eval.episodes"),
    Counterpart("eps_test", "eval.epsilon"),
    Counterpart("StopTrainingCriteria StopTrainingValue", "stop"),
    Counterpart("n_timesteps total_timesteps timesteps_total num_env_steps_sampled_lifetime", "stop.steps"),
    Counterpart("max_steps", "stop.steps", "An episode's limit is env.max_episode_steps."),
    Counterpart("MaxEpisodes", "stop.episodes", "Set stop.steps to null, or it may end the run first."),
    Counterpart("reward_threshold", "stop.eval_return"),
    Counterpart("stats_window_size ScoreAveragingWindowLength", "stop.window"),
    Counterpart("SaveAgentCriteria SaveAgentValue", "save"),
    Counterpart("save_freq", "save.steps"),
    Counterpart("exp_name wandb_project_name", "tracking.experiment"),
    Counterpart("tensorboard_log", "", "Leave it out: every run logs to MLflow, which `dqnflow up` shows."),
    Counterpart("callback", "pipeline", "A stage can be a function of yours."),
    Counterpart("n_epochs update_epochs num_epochs num_sgd_iter NumEpoch", "agent.ppo.epochs", kinds="ppo"),
    Counterpart("clip_range clip_coef clip_param eps_clip ClipFactor", "agent.ppo.clip", "It is constant.", "ppo"),
    Counterpart("gae_lambda lambda GAEFactor", "agent.ppo.gae_lambda", kinds="ppo"),
    Counterpart("ent_coef entropy_coeff EntropyLossWeight", "agent.ppo.entropy_weight", kinds="ppo"),
    Counterpart("vf_coef vf_loss_coeff", "agent.ppo.value_weight", kinds="ppo"),
    Counterpart("log_std_init", "agent.ppo.initial_std", "It is e to that power, before tanh squashes it.", "ppo"),
    Counterpart("num_minibatches", "train.batch_size", "It is train.round_steps / num_minibatches.", "ppo"),
    Counterpart(
        "normalize_advantage norm_adv", "", "Leave it out: each minibatch's advantages are standardised.", "ppo"
    ),
    Counterpart(
        "use_sde use_sde_at_warmup sde_sample_freq target_kl clip_range_vf clip_vloss ortho_init replay_buffer_class",
        "",
        "No key does the same.",
    ),
)


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def counterparts(name: str) -> list[Counterpart]:
    """What another library's name stands for. There are several if that depends on the algorithm."""
    return [each for each in COUNTERPARTS if _plain(name) in _plain(each.names).split()]
