"""What a column's canonical name suggests that it is for. `evidence` then checks its values."""

import re
from collections.abc import Collection

_NOTES = {
    "episode": ("episode", "episode_id", "episode_index"),
    "level": ("level",),
    "split": ("split",),
    "weight": ("weight", "weights"),
    "reward": ("reward", "rewards", "rews"),
    "step": ("step",),
    "start": ("episode_start", "episode_starts", "is_first"),
    "end": (
        *("done", "dones", "terminated", "terminations", "terminal", "terminals", "is_terminal", "is_last"),
        *("truncated", "truncations", "timeout", "timeouts"),
    ),
}
NOTE_OF = {name: role for role, names in _NOTES.items() for name in names}
_SYNONYMS = {
    "episode": r"(eps?|episodes?|traj|trajectory|rollout)_?(ids?|idx|index|num|number|no|nr)"
    r"|ep|episodes|traj|trajectory",
    "reward": r"(rew|reward|rewards|rwd)(_t|_?[(\[]\D*[)\]])?|next[._]rewards?",
    "start": r"is_?first|is_start",
    "end": r"(is_?|episode_|next[._])?(done|terminal|terminated|termination|truncated|truncation)s?|episode_ends?"
    r"|timelimit\.truncated",
}

ACTION = re.compile(r"(actions?|acts)(_?\d+|\[\d+\]|[./].+)?")
MASK = re.compile(r"action_masks?(_?\d+|\[\d+\])?")
NUMBERED = re.compile(r"(obs|observations?|actions?|acts)(_?\d+|\[\d+\])?")
OBSERVATION_ARRAY = re.compile(r"(obs|observations?)([./].+)?")
EPISODE_LENGTH = re.compile(r"((ep|episode|traj|seq)_?)?(lens?|lengths?)(_b)?")
REMARK = re.compile(r"remarks?|comments?|notes|description")

_INDEX = r"(_?\d+|\[\d+\]|[./].+)?"
_UNIT = r"(_?[(\[]\D*[)\]]|_(s|ms|us|ns|sec|secs|seconds|min|utc|id|idx|index|no|num|number))?"
_PROBABILITY = r"(log_?)?(probs?|probability|probabilities|likelihood)|logps?|log_?pi|logits|dist_inputs|propensity"
PROBABILITY_FIELD = re.compile(rf"(actions?|acts)\.({_PROBABILITY})")
_OUTCOME = re.compile(
    rf"(((all_)?actions?|act|a|behaviou?r|policy|old|chosen|logging|sampler)_?)?({_PROBABILITY}){_INDEX}"
    r"|propensity_?scores?|pscore"
    r"|((total|cumulative|cumul|cum|sum|episode|episodic|ep|final|discounted|disc|mc|shaped|raw|next)[._]?)*"
    rf"(rewards?|rews?|returns?)(_?(sum|total|to_?go|so_far))?{_UNIT}|rewards?{_INDEX}"
    r"|(?!prev|last|.*_to_)\w+_rewards?|rewards?_(?![xyz]$|pos|loc|dist|prev|last)\w+|rtg|ret"
    r"|(is_?|was_?|episode_|task_|next[._])?(success|successes|successful|succeeded|failure|failed|win|won|outcome)"
    rf"|(advantages?|value_targets?|td_error|vf_preds?|q_?values?){_INDEX}|(ep|episode)_(len|length)s?"
    r"|actions?_(?!space|dim|points|cost|count|repeat|prev|last)\w+"
)
_BOOKKEEPING = re.compile(
    rf"(prev_actions|prev_rewards){_INDEX}|unroll_id|agent_index|module_id|weights_seq_no|task_index|seed"
    r"|episode_name|transition_number|frame_index|unnamed:_0(\.\d+)?|__index_level_\d+__|timestamps?|time_stamp|datetime|date"
)
_CLOCK = re.compile(
    r"((sim|simulation|wall|unix|epoch|elapsed|run|log|utc|local|ros|real|global|env|game|episode|system|date)_)?"
    rf"(time|timestamp|time_?steps?|clock|elapsed|frame|ticks?|date|datetime|t|ts|steps?){_UNIT}"
    r"|index|idx|id|row|row_(id|num|number)|sample|iter|iteration"
)


def synonym_of(name: str) -> str | None:
    """The role for which this is another program's word."""
    return next((role for role, pattern in _SYNONYMS.items() if re.fullmatch(pattern, name)), None)


def follows_the_action(name: str, others: Collection[str]) -> bool:
    """What came after the action would give it away in training, and be missing when the policy acts."""
    earlier = re.sub(r"^next[._/]|[._]next$", "", name)
    is_later = earlier != name and (earlier in others or has_role(earlier) or earlier.startswith(("obs", "state")))
    return is_later or bool(re.fullmatch(r"episode_returns|infos?([./].*)?", name))


def may_follow_the_action(name: str, others: Collection[str]) -> bool:
    """Likewise, for names that could also be a measurement's."""
    if OBSERVATION_ARRAY.fullmatch(name):
        return False
    earlier = re.sub(r"^(next|new)[._/]?|[._]?(next|new|prime|tp1|after|t\+1)(?=(_\d+)?$)|'$", "", name)
    is_later = earlier != name and (earlier in others or earlier in ("obs", "observation", "state"))
    is_second = name in ("obs2", "state2") and name[:-1] in others and f"{name[:-1]}1" not in others
    return is_later or is_second or bool(_OUTCOME.fullmatch(name))


def is_bookkeeping(name: str) -> bool:
    return bool(_BOOKKEEPING.fullmatch(name))


def may_be_a_clock(name: str) -> bool:
    return bool(_CLOCK.fullmatch(name))


def has_role(name: str) -> bool:
    return name in NOTE_OF or bool(ACTION.fullmatch(name) or MASK.fullmatch(name))
