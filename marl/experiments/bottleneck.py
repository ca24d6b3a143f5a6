"""Names a run's bottleneck, and the setting to try."""

from collections.abc import Mapping

from marl.config.settings import Settings
from marl.devices.report import Placement

WAITING = 0.6  # below this share of its sampling time on or queued for a core, a runner mostly waits
CROWDED = 0.25  # above this share of the time queued for a core, the advice mentions it
NAMES = {"simulator": "the simulator", "policy": "the policy", "learner": "the learner", "idle": "idle time"}


def explain(spent: Mapping[str, float], settings: Settings, placement: Placement) -> str:
    """Describes how a run's time was split, and advises on its bottleneck.

    `spent` also has the runners' time on a core, as `cpu`, and any time in the queue for one, as `cpu_wait`.
    """
    parts = {part: seconds for part, seconds in spent.items() if part not in ("cpu", "cpu_wait")}
    total, worst = sum(parts.values()), max(parts, key=parts.__getitem__)
    shares = ", ".join(f"{part} {seconds / total:.0%}" for part, seconds in parts.items())
    sampling_s, queued_s = total - parts["learner"] - parts["idle"], spent.get("cpu_wait", 0.0)
    advice = _advice(worst, spent["cpu"] + queued_s < WAITING * sampling_s, settings, placement)
    if queued_s > CROWDED * total:
        advice += " The cores were crowded, and runners often had to queue for one: free some, or add more."
    return f"Time: {shares}.\nThe bottleneck is {NAMES.get(worst, worst)}. {advice}"


def _advice(part: str, waiting: bool, settings: Settings, placement: Placement) -> str:
    processes, available = placement["processes"], placement["available"]
    batched = any(process.get("batched") for process in processes)
    envs, runners = settings.num_envs_per_env_runner, settings.num_env_runners
    more_envs = f"num_envs_per_env_runner={max(2 * envs, 4)}"
    threads = f"env_stepping=threads {more_envs}" if envs == 1 else "env_stepping=threads"
    one_by_one = not batched and settings.stepping == "serial"
    lockstep = settings.sampling == "lockstep"
    more_runners = f"num_env_runners={max(2 * runners, 2)}"
    if runners >= available["cpus"]:
        more_runners += " on a machine with more cores"
    has_gpu = available["gpus"] and not placement["simulated_gpus"]

    if part == "simulator" and waiting:
        uneven = ", and sampling=async if its times vary" if lockstep and envs > 1 and not one_by_one else ""
        return f"Runners mostly wait for it: try {threads if one_by_one else more_envs}{uneven}."
    if part == "simulator" and settings.stepping == "processes":
        return "The envs keep their cores busy: try more cores, with an env for each."
    if part == "simulator":
        return f"The env keeps its runner's core busy: try {more_runners}."
    if part == "perception":
        on_gpu = any(model["device"] != "cpu" for process in processes for model in process["models"])
        if has_gpu and not on_gpu:
            return "The model runs on the CPU: try num_gpus_per_env_runner=auto."
        if settings.perception:
            more = f"{more_envs} or perception.half=true" if on_gpu else f"{more_runners}, or a GPU"
            return f"Try a smaller perception.size or an earlier perception.layer. Or try {more}."
        if one_by_one:
            return f"Each env calls the model alone: try {threads}, and join_calls=True if it mixes no rows."
        if on_gpu:
            return f"Try {more_envs} for larger batches, or half=True and compile=True in marl.load_model."
        return f"The model runs on the CPU: try {more_runners}, or a GPU with num_gpus_per_env_runner=auto."
    if part == "policy":
        large = ", or for a large network devices.policy=auto" if has_gpu else ""
        return f"It costs less in larger batches: try {more_envs}{large}."
    if part == "transfer":
        return f"Each step and each round has a fixed cost: try {more_envs}."
    if part == "learner":
        if lockstep and not (runners and settings.overlaps):
            overlap = "max_weights_lag=1" if runners else "num_env_runners=1 max_weights_lag=1"
            return f"Sampling waits for it: try {overlap}, which samples meanwhile."
        if not runners:
            return "It shares its process with the envs: try num_env_runners=1."
        fewer = "num_epochs" if hasattr(settings, "num_epochs") else "training_intensity"
        gpu = "num_gpus_per_learner=0.25" if has_gpu and not settings.num_gpus_per_learner else ""
        return f"Try {gpu or 'a higher num_cpus_per_learner'}, or a lower {fewer}."
    if settings.evaluation_interval:
        return f"Training waits for evaluation: try evaluation_interval={4 * settings.evaluation_interval}."
    if not lockstep:
        return (
            "Fast envs wait for slow ones to fill their part of each batch, or for faults (see events.jsonl)."
        )
    cure = (
        threads
        if one_by_one
        else f"sampling=async, or rollout_fragment_length={4 * settings.fragment_length}"
    )
    return f"Runners wait for the slowest, or for faults (see events.jsonl): try {cure}."
