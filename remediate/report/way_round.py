"""How to work on a machine as it is, for the programs that it is used with. Pure."""

from remediate.agent.verifier import images
from remediate.agent.verifier.tasks import CHECKS
from remediate.diagnosis import speedups
from remediate.model import Settings, Snapshot
from remediate.model.advice import VERIFY, Parts
from remediate.nccl.managed import ENV_FILE, Managed
from remediate.report.situation import Messages, Situation

SERVERS = {"vllm": "vLLM", "sglang": "SGLang"}
ONE_GPU = "Keep each job on one GPU, as with `export CUDA_VISIBLE_DEVICES={}`."


def meanwhile(now: Situation) -> Messages:
    """Say how to work on a failing machine without a reboot. Promise only what was tested."""
    result = now.node.verification
    if result.result != "fail" or result.wedged or (now.awaits_reboot and now.settings.reboot):
        return
    said = [way for program in now.programs or ["torchrun"] if (way := _for_program(program, now))]
    if not said and result.gpus_present > 1:
        said = [ONE_GPU.format(now.first_gpu)]
    yield from (("Meanwhile", way) for way in said)


def _for_program(program: str, now: Situation) -> str:
    result, env = now.node.verification, now.way_round.nccl_env
    if program == "llama.cpp":
        layers = (
            "llama.cpp works with `unset GGML_CUDA_P2P` and `-sm layer` (its way of copying was just tested)."
            " If it was built with NCCL, it may need a build with `-DGGML_CUDA_NO_PEER_COPY=ON`."
        )
        return layers if now.way_round.staged_copies_pass else ""
    if not env:
        return ""
    assignments = [f"{name}={value}" for name, value in env.items()]
    setting = f"`export {' '.join(assignments)}`"
    if result.image and not images.is_file(result.image):
        setting = " ".join(f"`-e {each}`" for each in assignments) + " for the container"
    if program in SERVERS:
        # Their own all-reduce reaches into the other GPUs' memory, whatever NCCL is told.
        flag = "" if result.only_nccl_fails else ", and give it `--disable-custom-all-reduce`"
        return f"Start {SERVERS[program]} with {setting} (just tested){flag}."
    limit = "" if result.only_nccl_fails else " Other copies between GPUs still fail."
    if result.is_only_slow or result.checks_failed == {"peer_memory"}:
        limit = " vLLM and SGLang also need `--disable-custom-all-reduce`."
    return f"torchrun jobs work with {setting} (just tested).{limit}"


def for_containers(snapshot: Snapshot | None, settings: Settings) -> str:
    """A pass with our NCCL settings holds for a container only if it is given them too."""
    if snapshot and Managed.on(snapshot.nccl).variables and (settings.image or snapshot.workloads.images):
        return f"Start your containers with `--env-file {ENV_FILE}`, or they lack the repair."
    return ""


def after_pass(now: Situation) -> Parts:
    """Say how to start the job, unless the checks that were chosen leave out what it may need."""
    settings, evidence = now.settings, now.evidence
    if settings.checks and not settings.verify_command and not set(CHECKS) <= set(settings.checks):
        return "Only those checks ran. For all of them, ", VERIFY.without("checks"), "."
    is_direct = evidence and speedups.ways(evidence).keys() - {"memory"}
    opt_in = " llama.cpp uses peer-to-peer only with `export GGML_CUDA_P2P=1`."
    start = "Nothing needs repair. Start your job." + opt_in * bool(is_direct and "llama.cpp" in now.programs)
    return for_containers(now.snapshot, settings) or start
