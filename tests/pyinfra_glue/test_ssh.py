"""The real command, over a real sshd and sudo in a scratch root."""

import contextlib
import functools
import json
import os
import socket
import subprocess
import threading
import time
from pathlib import Path

import pytest

from remediate.agent.journal import FOLDER
from remediate.agent.main import REPLY_MARK
from remediate.engine.agent_client import REPLY_LIMIT
from tests.harness import ROOT, Deployed, Ended, pyinfra_command
from tests.lab import BROKEN, HEALTHY, evidence
from tests.rigs.sshd import PASSWORD, Sshd, free_port, write_inventory

pytestmark = pytest.mark.system
REPAIR = {"reboot": True, "verify_command": "dma-check", "reboot_timeout": 60}


@pytest.fixture
def serve():
    with contextlib.ExitStack() as servers:
        yield lambda **options: servers.enter_context(Sshd(**options))


@pytest.fixture
def serve_node(serve):
    """A simulated node behind the sshd, which is away for a while when the node reboots."""

    def start(node, away=0.0, **options):
        def power_cycle():
            server.stop()
            time.sleep(away)
            server.start()

        def agent(program):
            reply = node.exchange(program, 0)[0]
            if node.reboot_asked:
                node.reboot()
                threading.Thread(target=power_cycle).start()
                time.sleep(0.5)
            return reply

        server = serve(agent=agent, **options)
        return server

    return start


@pytest.fixture
def deploy(tmp_path):
    def run(config, hosts, name="audit.py", *options, **settings):
        hosts = hosts if isinstance(hosts, dict) else {host: {} for host in hosts}
        return Deployed(tmp_path, write_inventory(tmp_path, config, hosts), name, *options, **settings)

    return run


def reached(node):
    return node["kernel"] is not None


def everything_written(run, folder):
    return run.output + "".join(path.read_text() for path in Path(folder).glob("report*"))


@pytest.mark.parametrize("options", [[], ["-y"], ["--dry"]])
def test_an_audit_is_one_command_a_node_and_writes_nothing(serve, deploy, options):
    server = serve()
    run = deploy(server.client_config("node-*"), ["node-1", "node-2", "node-3"], "audit.py", *options)
    assert all(map(reached, run.nodes.values()))
    assert (server.logins, server.commands) == (3, 3)
    assert not server.at(FOLDER).exists()


def test_sudo_passwords(serve, deploy, tmp_path):
    server = serve()
    hosts = {
        "right": {"ssh_user": "careful", "_sudo_password": PASSWORD},
        "needless": {"ssh_user": "trusted", "_sudo_password": PASSWORD},
        "root": {"ssh_user": "root"},
        "wrong": {"ssh_user": "careful", "_sudo_password": "s3cret, but wrong"},
        "absent": {"ssh_user": "careful"},
        "not-allowed": {"ssh_user": "guest", "_sudo_password": PASSWORD},
    }
    config = server.client_config("*").replace("  User trusted\n", "")
    run = deploy(config, hosts, "audit.py", "-vvv", "--debug")
    assert {name for name, node in run.nodes.items() if reached(node)} == {"right", "needless", "root"}
    assert "refused the password" in evidence(run.nodes["wrong"], "no-root")
    assert "password is required" in evidence(run.nodes["absent"], "no-root")
    assert evidence(run.nodes["not-allowed"], "no-root")
    assert "s3cret" not in everything_written(run, tmp_path) + server.log


def test_ctrl_d_at_the_sudo_prompt_is_no_password_for_any_node(serve, tmp_path):
    config = serve().client_config("*").replace("  User trusted\n", "")
    inventory = write_inventory(tmp_path, config, {name: {"ssh_user": "careful"} for name in "ab"})
    command = pyinfra_command(inventory, "audit.py", report=str(tmp_path / "report.json"))
    keyboard, terminal = os.openpty()
    pipes = {"stdin": terminal, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes) as process:
        shown = b""
        while chunk := process.stdout.read1():
            shown += chunk
            if b"sudo password for" in chunk:
                os.write(keyboard, b"\x04")
    os.close(keyboard)
    os.close(terminal)
    run = Ended(process.returncode, shown.decode(), tmp_path / "report.json")
    assert run.output.count("sudo password for") == 1
    assert all("password is required" in evidence(run.nodes[name], "no-root") for name in "ab")


def test_a_repair_crosses_its_reboot_through_a_jump_host_with_a_sudo_password(
    make_node, serve_node, deploy, tmp_path
):
    node, gate = make_node(BROKEN), make_node(BROKEN, board="Other")
    server, jump = serve_node(node, away=5), serve_node(gate)
    config = jump.client_config("bastion login") + server.client_config("gpu", "careful", ProxyJump="bastion")
    most_open, done = [0], threading.Event()

    def count_connections():
        while not done.wait(0.2):
            most_open[0] = max(most_open[0], jump.connections)

    threading.Thread(target=count_connections, daemon=True).start()
    hosts = {"gpu": {"_sudo_password": PASSWORD}, "login": {}}
    run = deploy(config, hosts, "fix_p2p.py", "-y", "-vvv", max_down=2, **REPAIR)
    done.set()
    assert (run.nodes["gpu"]["result"], len(node.boots)) == ("pass", 1)
    assert (run.nodes["login"]["outcome"], gate.boots) == ("reboot-pending", [])
    assert "jump host" in evidence(run.nodes["login"], "reboot-pending")
    assert jump.logins > 4
    assert most_open[0] <= 3  # the polls of a node that is down leave nothing open
    assert "s3cret" not in everything_written(run, tmp_path)


def test_a_jump_host_behind_proxycommand_is_recognised(make_node, serve_node, deploy, tmp_path):
    gate = make_node(BROKEN)
    server, jump = serve_node(make_node(HEALTHY)), serve_node(gate)
    proxy = f"ssh -F {tmp_path}/ssh_config -W %h:%p bastion"
    config = jump.client_config("bastion") + server.client_config("gpu", ProxyCommand=proxy)
    run = deploy(config, ["gpu", "bastion"], "fix_p2p.py", "-y", **REPAIR)
    assert (run.nodes["gpu"]["result"], run.nodes["bastion"]["outcome"], gate.boots) == (
        "pass",
        "reboot-pending",
        [],
    )


def test_connections_are_throttled_to_what_a_jump_host_takes(make_node, serve, serve_node, deploy):
    server, jump = serve_node(make_node(HEALTHY)), serve(options="MaxStartups 3")
    config = jump.client_config("bastion") + server.client_config("node-*", ProxyJump="bastion")
    names = [f"node-{number}" for number in range(20)]
    assert deploy(config, names, max_connecting=1, connect_retries=0).status == 0
    assert "MaxStartups" not in jump.log
    run = deploy(config, names, max_connecting=20, connect_retries=6)
    assert (run.status, "MaxStartups" in jump.log) == (0, True)


def test_banners_and_noisy_profiles(serve, deploy):
    noise = f"""
        printf 'Authorised use only\\033[31m\\n' >/etc/banner
        usermod --shell /bin/bash trusted
        cat >/home/trusted/.bashrc <<'END'
echo '{REPLY_MARK}0 {{"value": 1}}'; echo 'sudo: a tip' >&2; printf 'no newline \\377'
END
    """
    server = serve(options="Banner /etc/banner", prepare=noise)
    assert reached(deploy(server.client_config("node"), ["node"]).node)


def test_a_node_without_python_is_told_so(serve, deploy):
    server = serve(prepare="rm -f /usr/bin/python3* /usr/local/bin/python3*")
    assert evidence(deploy(server.client_config("node"), ["node"]).node, "no-python")


def reply_with(text, program):
    return f"{REPLY_MARK}{json.loads(program.splitlines()[-1])['argument']['nonce']} {text}\n"


def test_bad_replies_fail_their_nodes_alone(make_node, serve, serve_node, deploy):
    agents = {
        "oversized": lambda _: "x" * (3 * REPLY_LIMIT),
        "cut-off": functools.partial(reply_with, '{"value": {"boot_id"'),
        "misshapen": functools.partial(reply_with, '{"value": {"devices": 7}}'),
        "silent": lambda _: "\x1b]0;title\x07",
    }
    config = "".join(serve(agent=agent).client_config(name) for name, agent in agents.items())
    run = deploy(config + serve_node(make_node(HEALTHY)).client_config("well"), [*agents, "well"])
    assert (run.status, run.nodes["well"]["succeeded"]) == (1, True)
    assert all(evidence(run.nodes[name], "bad-reply") for name in agents)
    assert "16 MiB" in evidence(run.nodes["oversized"], "bad-reply")
    assert "\x07" not in run.output


def test_a_node_that_freezes_in_a_check_fails_alone(make_node, serve_node, deploy, tmp_path):
    (tmp_path / "config.py").write_text("from pyinfra import config\nconfig.CONNECT_TIMEOUT = 1\n")
    frozen, slow = make_node(HEALTHY), make_node(HEALTHY)
    servers = serve_node(frozen), serve_node(slow)
    frozen.before_action = lambda _, subject: "dma-check" in subject and servers[0].freeze()
    slow.before_action = lambda _, subject: "dma-check" in subject and time.sleep(9)
    config = servers[0].client_config("frozen") + servers[1].client_config("slow")
    run = deploy(config, ["frozen", "slow"], "verify_p2p.py", "-y", **REPAIR)
    assert (run.status, run.nodes["slow"]["result"]) == (1, "pass")
    assert "silent for 6 s" in evidence(run.nodes["frozen"], "unreachable")


def test_a_connection_that_died_while_its_node_waited_is_made_again(make_node, serve_node, deploy):
    nodes = make_node(BROKEN), make_node(BROKEN)
    servers = [serve_node(node) for node in nodes]
    for node, other in zip(nodes, reversed(servers), strict=True):

        def cut_the_other(kind, subject, other=other):
            if kind == "reboot" and not any(each.boots for each in nodes):
                other.stop()
                other.start()

        node.before_action = cut_the_other
    config = servers[0].client_config("a") + servers[1].client_config("b")
    assert deploy(config, ["a", "b"], "fix_p2p.py", "-y", **REPAIR).status == 0


def test_a_node_that_is_listed_twice_is_changed_once(make_node, serve_node, deploy):
    node = make_node(BROKEN)
    run = deploy(serve_node(node).client_config("a b"), ["a", "b"], "fix_p2p.py", "-y", max_down=2, **REPAIR)
    assert sorted(each["outcome"] for each in run.nodes.values()) == ["repaired", "skipped"]
    assert len(node.boots) == 1


def test_a_port_that_opens_before_its_sshd_gives_no_traceback(serve, deploy):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=lambda: listener.accept()[0].close(), daemon=True).start()
        config = serve().client_config("node", Port=listener.getsockname()[1])
        assert deploy(config, ["node"], connect_retries=0).node["outcome"] == "unreachable"


def test_every_node_unreachable_still_gives_a_report(serve, deploy):
    server = serve()
    config = server.client_config("closed", Port=free_port()) + server.client_config(
        "stranger", "nobody-here"
    )
    run = deploy(config, ["closed", "stranger"], "fix_p2p.py", connect_retries=1)
    assert (run.status, [node["outcome"] for node in run.nodes.values()]) == (1, ["unreachable"] * 2)
    assert "Authentication" in evidence(run.nodes["stranger"], "unreachable")
    assert server.log.count("Invalid user") == 1  # a refused login is not tried again


@pytest.mark.parametrize("first", [[], ["audit.py"]])
def test_real_nodes_need_a_terminal_or_y(make_node, serve_node, deploy, first):
    node = make_node(BROKEN)
    config = serve_node(node).client_config("gpu")
    also = [str(ROOT / "deploy" / name) for name in first]
    run = deploy(config, ["gpu"], "fix_p2p.py", *also, **REPAIR)
    assert (run.status, "add -y" in run.output) == (2, True)
    assert deploy(config, ["gpu"], "fix_p2p.py", "--dry", **REPAIR).node["plan"]
    assert not node.disk.at(FOLDER).exists()
