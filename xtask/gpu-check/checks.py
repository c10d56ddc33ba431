"""The checks. Each notes its figures before it judges them, so that a failure keeps them."""

from __future__ import annotations

import functools
import json
import statistics
from typing import Callable

import reference
from runner import BARE, STEPS_BEFORE_STOP, WINDOW_STEPS, Failed, Json, NotRun, Run, Runner, require

Check = Callable[[Runner, Json], None]

TIMED = ("cupti", "events")
MODES = ("off", *TIMED)
COMPARED_STEPS = 20
POINTS = 2
# In percent, beyond the noise.
MOST_OVERHEAD = 3
# CUPTI's capped pool, and as much again.
MOST_MEMORY_GROWTH = 128 << 20


def for_each(modes: tuple[str, ...], check: Callable[[str], None]) -> None:
    """Goes on to the other modes after one fails."""
    failures = []
    for mode in modes:
        try:
            check(mode)
        except Failed as failure:
            failures.append(f"{mode}: {failure}")
        except NotRun:
            if not failures:
                raise
    require(not failures, "; ".join(failures))


def needs_real_gpu(runner: Runner, because: str) -> None:
    if runner.simulate:
        raise NotRun(f"needs a real GPU: {because}")


def median_ms(steps: list[list[int]]) -> float:
    return statistics.median(end - start for start, end in steps) / 1e6


def require_step_count(run: Run) -> None:
    found, taken = len(run.rank["steps"]), len(run.output["steps"])
    require(found == taken, f"{found} steps were found of {taken}")


def require_steps(run: Run) -> None:
    require_step_count(run)
    require(run.rank["counts"]["lost"] == 0, f"records were lost: {run.rank['counts']}")


def same_results(job: str, runner: Runner, figures: Json, modes: tuple[str, ...] = MODES) -> None:
    """The job's results are the same to the bit in each mode as without stepscope."""
    expected = figures[BARE] = runner.run(job, BARE).output["results"]

    def check(mode: str) -> None:
        run = runner.run(job, mode)
        figures[mode] = run.output["results"]
        if figures[mode] != expected and runner.run(job, BARE, "again").output["results"] != expected:
            raise NotRun("its results vary without stepscope too")
        require(figures[mode] == expected, "the results changed")
        run.require_method()
        require(run.rank["counts"]["launches"] > 0, "the hooks saw no launch")

    for_each(modes, check)


def real_results(job: str, runner: Runner, figures: Json, modes: tuple[str, ...] = MODES) -> None:
    needs_real_gpu(runner, "the simulator computes nothing, and the CUDA runtime refuses it")
    same_results(job, runner, figures, modes)


def witness(runner: Runner, job: str, mode: str) -> reference.Reference:
    """On a real GPU it takes a run of its own, as CUPTI has only one client."""
    if runner.simulate:
        return reference.from_simulator(runner.run(job, mode))
    witnessed = reference.from_profiler(runner.run(f"{job}_profiled", BARE).folder / "trace.json")
    if not witnessed.kernels:
        raise NotRun("torch.profiler saw no kernel, even without stepscope")
    return witnessed


def counts(runner: Runner, figures: Json) -> None:
    def check(mode: str) -> None:
        rank = runner.run("train", mode).rank
        found = figures[mode] = rank["counts"]
        linked = figures[f"{mode}_linked_fraction"] = rank["linked_fraction"]
        require(mode == "off" or (linked or 0) >= 0.99, f"only {linked} of the kernels have their launch")
        witnessed = witness(runner, "train", mode)
        kernels, copies = len(witnessed.kernels), len(witnessed.copies)
        figures["reference"] = {"kernels": kernels, "copies": copies}
        expected = {"launches": kernels, "kernels": kernels, "copies": copies, "lost": 0}
        keys = ["launches"] if mode == "off" else list(expected)
        require(all(found[key] == expected[key] for key in keys), f"{found} is not {expected}")

    runner.run("train", BARE)
    for_each(MODES, check)


def breakdown(runner: Runner, figures: Json) -> None:
    def check(mode: str) -> None:
        run = runner.run("train", mode)
        run.require_method()
        require_steps(run)
        steps = run.rank["steps"][-COMPARED_STEPS:]

        def share(owner: str) -> float:
            owned: int = sum(step[f"{owner}_ns"] for step in steps)
            wall: int = sum(step["wall_ns"] for step in steps)
            return round(100 * owned / wall, 2)

        found = figures[mode] = {owner: share(owner) for owner in reference.OWNERS}
        expected = figures[f"{mode}_reference"] = witness(runner, "train", mode).shares(COMPARED_STEPS)
        close = all(abs(found[owner] - expected[owner]) <= POINTS for owner in found)
        require(close, f"{found} is over {POINTS} points from {expected}")

    runner.run("train", BARE)
    for_each(TIMED, check)


def overhead(runner: Runner, figures: Json) -> None:
    """Bare runs come first and last, and their difference is the noise."""

    def note(mode: str, label: str = "") -> None:
        run = runner.run("speed", mode, label)
        for model, steps in run.output["models"].items():
            figures.setdefault(model, {})[f"{label or mode}_ms"] = round(median_ms(steps), 3)
        if mode != BARE:
            run.require_method()

    note(BARE)
    for_each(MODES, note)
    note(BARE, "again")
    for model in figures.values():
        bare = (model["bare_ms"] + model["again_ms"]) / 2
        model["noise_percent"] = round(100 * abs(model["bare_ms"] - model["again_ms"]) / bare, 2)
        model.update({f"{mode}_percent": round(100 * (model[f"{mode}_ms"] / bare - 1), 2) for mode in MODES})
    needs_real_gpu(runner, "the simulator does not cost what a driver and CUPTI cost")
    # Events are only the fallback, and cost two more calls a launch.
    judged = {"compute_bound": MODES, "launch_bound": ("cupti",), "graph": ("cupti",)}
    slow = [
        f"{name} is {figures[name][f'{mode}_percent']}% slower with {mode}"
        for name, modes in judged.items()
        for mode in modes
        if figures[name][f"{mode}_percent"] > MOST_OVERHEAD + figures[name]["noise_percent"]
    ]
    require(not slow, "; ".join(slow))


def require_whole_steps(run: Run, runner: Runner, figures: Json) -> None:
    """No step that is reported lacks its work."""
    run.require_method()
    usual = statistics.median(step["compute_ns"] for step in runner.run("train", "cupti").rank["steps"])
    steps = [step for step in run.rank["steps"] if not step["warmup"]]
    require(bool(steps), "no step was reported")
    least = figures["least_compute"] = round(min(step["compute_ns"] for step in steps) / usual, 3)
    figures["unknown_ns"] = sum(step["unknown_ns"] for step in steps)
    figures["steps"] = len(run.rank["steps"])
    require(least >= 0.8, f"a step has only {least} of the usual compute")


def window(runner: Runner, figures: Json) -> None:
    require_whole_steps(runner.run("windowed", "cupti"), runner, figures)
    require(figures["steps"] == WINDOW_STEPS and figures["unknown_ns"] == 0, f"the window has {figures}")


def stop_after(runner: Runner, figures: Json) -> None:
    require_whole_steps(runner.run("stopped", "cupti"), runner, figures)
    require(figures["steps"] == STEPS_BEFORE_STOP and figures["unknown_ns"] == 0, f"the run has {figures}")


def kill(runner: Runner, figures: Json) -> None:
    """From the first launch whose timings were lost, the gaps between kernels are rightly unknown."""
    run = runner.run("killed", "cupti")
    require_whole_steps(run, runner, figures)
    require(not run.report["complete"], "the report calls a killed job complete")


def long_graph(runner: Runner, figures: Json) -> None:
    run = runner.run("long_graph", "auto")
    found = figures["counts"] = run.rank["counts"]
    figures["source"] = run.report["sources"]["gpu"]
    growth = figures["memory_growth_bytes"] = run.output["memory_growth_bytes"]
    replayed = figures["replayed_kernels"] = run.output["replayed_kernels"]
    require(growth <= MOST_MEMORY_GROWTH, f"the GPU's free memory fell by {growth} bytes")
    require(found["kernels"] >= replayed and found["lost"] == 0, f"{found} for {replayed} kernels")


def graphs(runner: Runner, figures: Json) -> None:
    def check(mode: str) -> None:
        found = figures[f"{mode}_counts"] = runner.run("graph", mode).rank["counts"]
        expected = figures["reference_kernels"] = len(witness(runner, "graph", mode).kernels)
        require(found["kernels"] == expected and found["lost"] == 0, f"{found} for {expected} kernels")

    same_results("graph", runner, figures, TIMED)
    for_each(TIMED, check)


def compilation(runner: Runner, figures: Json) -> None:
    """Its results include how many graphs and graph breaks there were."""
    real_results("compiled", runner, figures, ("cupti",))
    require_steps(runner.run("compiled", "cupti"))


def forked_workers(runner: Runner, figures: Json) -> None:
    same_results("workers", runner, figures, ("cupti",))
    run = runner.run("workers", "cupti")
    require_steps(run)
    steps = run.rank["steps"]
    blamed = figures["dataloader_ms"] = sum(step["waiting"].get("dataloader", 0) for step in steps) / 1e6
    waited = figures["stopwatch_ms"] = run.output["loader_ns"] / 1e6
    wall = sum(step["wall_ns"] for step in steps) / 1e6
    require(abs(blamed - waited) <= 0.03 * wall, f"the loader got {blamed:.0f} ms, and took {waited:.0f} ms")


def profiler_mid_run(runner: Runner, figures: Json) -> None:
    needs_real_gpu(runner, "torch.profiler's CUPTI refuses the simulator")

    def kernels_seen(mode: str) -> int:
        return len(reference.from_profiler(runner.run("interrupted", mode).folder / "trace.json").kernels)

    alone = figures["profiler_kernels_alone"] = kernels_seen(BARE)
    if alone == 0:
        raise NotRun("torch.profiler saw no kernel, even without stepscope")
    beside = figures["profiler_kernels"] = kernels_seen("auto")
    run = runner.run("interrupted", "auto")
    told = figures["told"] = [run.report["sources"]["gpu"], *run.report["warnings"]]
    require(beside == alone, f"torch.profiler saw {beside} kernels, and {alone} without stepscope")
    require("profiler" in json.dumps(told), "the report does not say that another profiler took CUPTI")
    require_step_count(run)


def time_slicing(runner: Runner, figures: Json) -> None:
    def measure(run: Run) -> Json:
        run.require_method()
        require_steps(run)
        reported = {
            f"{part}_ms": statistics.median(step[f"{part}_ns"] for step in run.rank["steps"]) / 1e6
            for part in ("wall", "compute")
        }
        return {"stopwatch_ms": median_ms(run.output["steps"]), **reported}

    solo = figures["solo"] = measure(runner.run("solo", "cupti"))
    pair = [runner.start("tenant", "cupti", label) for label in ("a", "b")]
    try:
        shared = figures["shared"] = [measure(run.finish()) for run in pair]
    finally:
        for run in pair:
            run.stop()
    for tenant in shared:
        tenant["slowdown"] = round(tenant["stopwatch_ms"] / solo["stopwatch_ms"], 3)
        tenant["compute_stretch"] = round(tenant["compute_ms"] / solo["compute_ms"], 3)
    for each in (solo, *shared):
        require(abs(each["wall_ms"] / each["stopwatch_ms"] - 1) <= 0.03, f"the step time is wrong: {each}")
    require(all(tenant["slowdown"] > 1.3 for tenant in shared), "the two jobs did not share one GPU's time")


def fixtures(runner: Runner, figures: Json) -> None:
    folder = runner.run("train", "cupti").folder
    samples = [json.loads(line) for line in (runner.run("solo", "cupti").folder / "nvml.jsonl").open()]
    figures["cupti_bytes"] = sum(path.stat().st_size for path in folder.glob("*.cupti"))
    figures["recording_bytes"] = sum(path.stat().st_size for path in folder.glob("*.stepscope"))
    figures["busy_nvml_samples"] = sum(sample["gpu_percent"] > 0 for sample in samples)
    require(all(figures.values()), f"something was not saved: {figures}")


# The most telling first, in case time runs out.
CHECKS: dict[str, Check] = {
    "results-training": functools.partial(same_results, "train"),
    "counts": counts,
    "breakdown": breakdown,
    "overhead": overhead,
    "long-graph": long_graph,
    "stop-after": stop_after,
    "kill": kill,
    "window": window,
    "graphs": graphs,
    "profiler-mid-run": profiler_mid_run,
    "forked-workers": forked_workers,
    "compile": compilation,
    "time-slicing": time_slicing,
    "fixtures": fixtures,
    "results-torch": functools.partial(real_results, "torch", modes=TIMED),
    "results-triton": functools.partial(real_results, "triton", modes=TIMED),
    "results-jax": functools.partial(real_results, "jax", modes=TIMED),
}
