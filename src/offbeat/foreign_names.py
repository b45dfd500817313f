"""What Stable-Baselines3 and TRL call offbeat's settings, for the hint after an unknown one."""

from collections.abc import Collection

from offbeat.errors import did_you_mean

_OFFBEAT_NAMES = {
    "Stable-Baselines3": {
        "n_steps": "rollout_steps",
        "total_timesteps": "steps",
        "n_timesteps": "steps",
        "n_envs": "envs",
        "n_epochs": "epochs",
        "batch_size": "minibatch_size",
        "clip_range": "clip",
        "ent_coef": "entropy_coef",
        "vf_coef": "value_coef",
        "normalize_advantage": "normalise_advantages",
        "norm_obs": "normalise_obs",
        "norm_reward": "scale_rewards",
        "policy_kwargs": "hidden",
        "net_arch": "hidden",
        "activation_fn": "activation",
        "log_std_init": "log_std",
        "features_extractor_class": "encoder",
        "n_stack": "frames",
        "tensorboard_log": "tensorboard",
        "eval_freq": "eval_every",
        "n_eval_episodes": "eval_episodes",
        "reward_threshold": "stop_at_return",
        "info_keywords": "info_keys",
        "buffer_size": "replay_size",
        "gradient_steps": "update_ratio",
        "train_freq": "rollout_steps",
        "exploration_final_eps": "epsilon",
        "exploration_fraction": "exploration_steps",
        "target_update_interval": "tau",
        "replay_buffer_class": "her",
        "n_sampled_goal": "her_fraction",
        "verbose": "progress",
        "progress_bar": "progress",
    },
    "TRL": {
        "max_steps": "steps",
        "num_generations": "group_size",
        "max_completion_length": "max_new_tokens",
        "max_prompt_length": "max_prompt_tokens",
        "num_iterations": "updates_per_batch",
        "beta": "kl_coef",
        "epsilon": "clip_low",
        "epsilon_high": "clip_high",
        "scale_rewards": "advantage_scaling",
        "mask_truncated_completions": "mask_cut_off",
        "per_device_train_batch_size": "microbatch",
        "reward_funcs": "reward",
        "train_dataset": "prompts",
        "eval_dataset": "eval_prompts",
        "eval_steps": "eval_every",
        "generation_batch_size": "batch_prompts",
        "loss_type": "loss",
        "importance_sampling_level": "loss",
        "off_policy_mask_threshold": "off_policy_threshold",
        "max_tool_calling_iterations": "max_turns",
        "vllm_server_base_url": "server",
        "teacher_model": "teacher",
        "vllm_importance_sampling_mode": "correction",
        "peft_config": "lora_rank",
    },
}
_OFF_POLICY_NAMES = {"n_steps": "n_step", "ent_coef": "temperature"}
"""Those of Stable-Baselines3's names that mean something else in its SAC and DQN than in its PPO."""


def hint_for_setting(name: str, known: Collection[str], *, as_flag: bool = False) -> str:
    """A sentence that offers the setting among `known` that `name` probably means, with a leading space, or nothing."""

    def spelled(keyword: str) -> str:
        return "--" + keyword.replace("_", "-") if as_flag else keyword

    keyword = name.lstrip("-").replace("-", "_")
    # Away from language models, TRL's names are too ordinary to be taken for TRL's.
    libraries = ["TRL", "Stable-Baselines3"] if "lora_rank" in known else ["Stable-Baselines3"]
    keywords = () if as_flag else ("progress", "encoder")  # Python takes these beside the settings
    for library in libraries:
        equivalent = (_OFFBEAT_NAMES[library] | (_OFF_POLICY_NAMES if "n_step" in known else {})).get(keyword)
        if equivalent is not None and (equivalent in known or equivalent in keywords):
            return f" {library}'s {keyword} is {spelled(equivalent)!r} here."
    return did_you_mean(name, map(spelled, known))
