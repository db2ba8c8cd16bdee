"""p2p_image with mocks of Docker and Apptainer. They follow their manuals, and start no container."""

import json
import sys

import pytest

from remediate.agent import bundle
from remediate.agent.system import System
from remediate.agent.verifier import images
from remediate.sim.gpus import Rig, start_worker
from tests.agent.verifier.rigs import gpus, verify

CLIENT = """#!{python}
import json, pathlib, sys, time
folder, words = pathlib.Path({folder!r}), sys.argv[1:]
running = folder / "running"
if {complaint!r} and words[0] == {fails_in!r}:
    sys.exit({complaint!r})
if words[0] == "run":
    running.write_text(json.dumps(words))
    time.sleep(600)
elif words[0] == "rm":
    running.unlink()
elif words[0] == "container" and not running.exists():
    sys.exit("Error response from daemon: No such container")
"""
DENIED = (
    "permission denied while trying to connect to the Docker daemon socket at unix:///var/run/docker.sock"
)
DOWN = "Cannot connect to the Docker daemon at unix:///var/run/docker.sock. Is the docker daemon running?"
NO_TOOLKIT = (
    'docker: Error response from daemon: could not select device driver "" with capabilities: [[gpu]].'
)
NO_PYTHON = 'OCI runtime create failed: exec: "python3": executable file not found in $PATH: unknown.'


class Inside(System):
    """Runs the checks on a simulated rig, with only what a container would be given."""

    def spawn(self, argv, account=None, env=None, stdin="", cwd="/"):
        if not argv[-1].endswith(bundle.BOOTSTRAP):
            return super().spawn(argv, account, env, stdin, cwd)
        return start_worker(stdin, {}, Rig(gpus(2)))


@pytest.fixture
def with_mock(tmp_path):
    """Only the mock is on the PATH of the request."""

    def run(engine, complaint="", fails_in="", system=None, **request):
        if engine:
            fields = {
                "python": sys.executable,
                "folder": str(tmp_path),
                "complaint": complaint,
                "fails_in": fails_in,
            }
            (tmp_path / engine).write_text(CLIENT.format(**fields))
            (tmp_path / engine).chmod(0o755)
        env = {"PATH": str(tmp_path), **request.pop("env", {})}
        usual = {"image": "vllm/vllm-openai", "checks": ["driver_copy"], "trusted": True}
        return verify(system or System(), {**usual, "env": env, **request})

    return run


@pytest.mark.parametrize(
    ("engine", "complaint", "fails_in", "cause", "advice"),
    [
        (None, "", "", "no-engine", "Docker or Podman"),
        ("docker", DENIED, "image", "engine-denied", "group docker"),
        ("docker", DOWN, "image", "engine-down", "systemctl start docker"),
        ("docker", "Error response from daemon: No such image: x", "image", "no-image", "`docker pull vllm/"),
        ("docker", NO_TOOLKIT, "run", "container-gpus", "NVIDIA Container Toolkit"),
        ("docker", NO_PYTHON, "run", "no-torch", "its interpreter's path"),
        ("docker", "docker: no space left on device", "run", "no-engine", "can start the image"),
    ],
)
def test_each_trouble_with_an_engine_has_its_own_cause(with_mock, engine, complaint, fails_in, cause, advice):
    result = with_mock(engine, complaint, fails_in, checks=["copy"])
    assert (result.result, result.cause, advice in result.next_step) == ("unverified", cause, True)


def test_the_last_words_of_a_container_that_never_reads_its_input_arrive(with_mock, tmp_path):
    # Podman may lose them if input was waiting, as conmon's socket is then reset.
    (tmp_path / "podman").write_text(
        f"#!{sys.executable}\nimport select, sys\n"
        "if sys.argv[1] == 'container': sys.exit(1)\n"
        "if sys.argv[1] == 'run': sys.exit(1 if select.select([0], [], [], 0.3)[0] else 'python3: broken')\n"
    )
    (tmp_path / "podman").chmod(0o755)
    assert "python3: broken" in with_mock(None, checks=["copy"]).summary


@pytest.mark.slow
def test_a_container_that_outlives_its_client_is_removed(with_mock, tmp_path):
    result = with_mock("docker", startup_seconds=1)
    assert (result.cause, result.wedged, (tmp_path / "running").exists()) == ("check-not-run", False, False)


@pytest.mark.slow
def test_one_that_cannot_be_removed_counts_as_wedged(with_mock, tmp_path):
    result = with_mock("docker", "could not kill: tried to kill container", "rm", startup_seconds=1)
    options = json.loads((tmp_path / "running").read_text())
    assert (result.wedged, {"--network=none", "--pull=never", "--gpus=all"} <= set(options)) == (True, True)


@pytest.mark.parametrize(
    ("engine", "image"), [("docker", "vllm"), ("apptainer", "/x/torch.sif"), ("singularity", "/x/y")]
)
def test_the_checks_get_our_profile_and_only_a_jobs_variables(
    with_mock, tmp_path, monkeypatch, engine, image
):
    (tmp_path / "nccl.env").write_text("# ours\nNCCL_P2P_LEVEL=NVL\nNCCL_SOCKET_IFNAME==ib0\n")
    monkeypatch.setattr(images, "PROFILE", str(tmp_path / "nccl.env"))
    env = {"NCCL_DEBUG": "WARN", "LD_PRELOAD": "/host.so"}
    result = with_mock(engine, system=Inside(), image=image, env=env)
    assert (result.result, result.runner) == ("pass", f"{engine} with the image {image}")
    given = {name: value for name, value in result.environment.items() if name != "NCCL_CONF_FILE"}
    assert given.items() >= {"NCCL_P2P_LEVEL": "NVL"}.items()
    assert not {"LD_PRELOAD", "NCCL_SOCKET_IFNAME"} & given.keys()
