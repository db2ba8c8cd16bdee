"""Answer `verify` with the transcript of one run. docs/formats.md lists the request's keys."""

from __future__ import annotations

import posixpath
import shlex
from dataclasses import asdict

from .. import bundle, gpu_operator
from ..errors import AgentError, BootEnded
from ..process import ERROR_TAIL, KILL_GRACE_SECONDS
from ..protocol import VerifyRequest
from ..secrecy import masked_output
from ..system import System
from . import containers, counters, images, installations, interpreter, nccl_settings, supervisor, tasks
from .events import Facts, Job, Obstacle, SiteRun, Transcript

WORKER_ENTRY = "verifier.worker.main:main"
# With the time that the worker spends on other pairs afterwards, a hang is reported within 20 s.
STALL_SECONDS = 10.0
STARTUP_SECONDS = 300.0
SITE_COMMAND_SECONDS = 600.0


def verify(system: System, request: VerifyRequest) -> object:
    if request.get("boot_id") not in (None, system.boot_id()):
        raise BootEnded("it has rebooted since we last looked at it")
    began, command = system.now(), request.get("site_command")
    before = counters.read(system, request)
    transcript = _run_site_command(system, request, command) if command else _run_checks(system, request)
    if not transcript.wedged:  # NVML would hang too
        transcript.errors = counters.grown(before, counters.read(system, request))
    transcript.seconds = system.now() - began
    return asdict(transcript)


def _run_checks(system: System, request: VerifyRequest) -> Transcript:
    def choose(python: str | list[str] | None) -> interpreter.Interpreter | None:
        trusted = bool(request.get("trusted"))
        return interpreter.choose(system, python, request.get("user"), request.get("cwd"), trusted)

    checks, named = tasks.checks_of(request), request.get("python")
    for name in set(request.get("checks") or ()) - set(checks):
        raise AgentError(f"there is no check named {name!r}; choose from {', '.join(tasks.ALL_CHECKS)}")
    if len(request.get("gpus") or ()) == 1 and "meeting" not in request and tasks.fewest_gpus(request) > 1:
        return Transcript(obstacles=[Obstacle("too-few-gpus", "there is only one GPU to test")])
    try:
        if request.get("image"):
            return _run_in_image(system, request, images.find(system, request, choose), checks)
        chosen = choose(named if named or tasks.needs_torch(checks) else system.interpreter())
    except AgentError as error:
        return Transcript(obstacles=[Obstacle("check-not-run", str(error), wrong_user=True)])
    lack = _lack_of_torch(chosen, named)
    if lack and tasks.may_do_without_torch(request) and (own := choose(system.interpreter())):
        transcript = _run_worker(system, request, own, [*tasks.WITHOUT_TORCH])
        if not any(each.cause in ("no-driver", "no-torch") for each in transcript.obstacles):
            transcript.lack_of_torch = lack
            return transcript
    if chosen is None:
        is_engine = isinstance(named, list) and containers.is_engine(named[:1])
        return Transcript(obstacles=[Obstacle("no-engine" if is_engine else "no-torch", lack)])
    return _run_worker(system, request, chosen, checks)


def _run_in_image(
    system: System, request: VerifyRequest, found: images.Container | Obstacle, checks: list[str]
) -> Transcript:
    if isinstance(found, Obstacle):
        return Transcript(obstacles=[found])
    chosen = found.interpreter._replace(env={**found.interpreter.env, **found.client_env})
    try:
        transcript = _run_worker(
            system, {**request, "env": images.environment(system, request)}, chosen, checks
        )
    finally:
        is_gone = found.remove(system)
    transcript.runner = f"{posixpath.basename(found.engine)} with the image {request['image']}"
    transcript.wedged |= not is_gone
    for obstacle in transcript.obstacles:
        if obstacle.cause == "no-torch" and not images.ABOUT_PYTHON.search(obstacle.text):
            obstacle.cause = "no-engine"  # it did not start the container
    return transcript


def _run_worker(
    system: System, request: VerifyRequest, chosen: interpreter.Interpreter, checks: list[str]
) -> Transcript:
    meeting, isolation = request.get("meeting"), nccl_settings.isolation(system, request)
    connect_seconds = meeting["connect_seconds"] if meeting else 0
    job = Job(
        checks=checks,
        gpus=request.get("gpus") or [],
        fewest_gpus=tasks.fewest_gpus(request),
        env={name: str(value) for name, value in (request.get("env") or {}).items()},
        default_env=isolation.env,
        stall_seconds=request.get("stall_seconds") or STALL_SECONDS,
        startup_seconds=(request.get("startup_seconds") or STARTUP_SECONDS) + connect_seconds,
        meeting=meeting,
    )
    transcript = Transcript(
        shlex.join(chosen.argv), chosen.user, withheld=isolation.withheld, warnings=[*chosen.warnings]
    )
    in_container = request.get("image") or containers.is_engine(chosen.argv)
    command = isolation.command(chosen.command((bundle.PROMPT if in_container else "") + bundle.BOOTSTRAP))
    env = {**chosen.env, **isolation.env, **job["env"]}
    preloads = gpu_operator.libraries(system, *gpu_operator.FOR_CUDA)
    if preloads and not in_container:
        env["LD_PRELOAD"] = ":".join(filter(None, [env.get("LD_PRELOAD"), *preloads]))
    try:
        child = system.spawn(command, chosen.account, env, bundle.program(WORKER_ENTRY, job), chosen.cwd)
    except OSError as error:
        transcript.obstacles.append(
            Obstacle("no-torch", f"{chosen.argv[0]} would not start: {error.strerror}")
        )
    else:
        if in_container:  # Podman can lose the last words of a container that ends with its input unread
            child.await_prompt()
        supervisor.follow(system, child, job, transcript)
    if containers.is_engine(chosen.argv) and not request.get("image") and transcript.facts == Facts():
        for obstacle in (each for each in transcript.obstacles if each.cause == "no-torch"):
            obstacle.cause = "launcher"  # no Python of ours has spoken, so the image ran something else
    return transcript


def _run_site_command(system: System, request: VerifyRequest, command: str) -> Transcript:
    began, seconds = system.now(), request.get("site_command_seconds") or SITE_COMMAND_SECONDS
    isolation, account = nccl_settings.isolation(system, request), system.account(system.uid)
    done = system.run(isolation.command(["sh", "-c", command]), seconds, env=isolation.env)
    stdout, stderr = (masked_output(said[-ERROR_TAIL:], command) for said in (done.stdout, done.stderr))
    done = done._replace(stdout=stdout, stderr=stderr)
    transcript = Transcript(command, account.name if account else None, withheld=isolation.withheld)
    transcript.site_run = SiteRun(done.status, done.stdout.strip()[-600:] if done.ok else done.complaint)
    # Only a process that will not die uses up the grace that follows its deadline.
    transcript.wedged = done.status is None and system.now() - began >= seconds + KILL_GRACE_SECONDS
    nccl_settings.read_files(system, transcript.facts)
    return transcript


def _lack_of_torch(chosen: interpreter.Interpreter | None, named: str | list[str] | None) -> str:
    """Say why there is no usable torch, as far as that is known without starting it."""
    if chosen is None:
        program = named[0] if isinstance(named, list) and named else named
        return f"{program} was not found" if program else "no Python with torch was found"
    found = chosen.installation
    return (installations.flaw(found.torch_version, found.cuda) if found else None) or ""
