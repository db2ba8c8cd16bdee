import pytest

from remediate.diagnosis import diagnose
from remediate.model.settings import Settings
from remediate.model.verification import Verification
from remediate.nccl.managed import CONF
from tests.harness import declare, snapshot_of


def found(node, verification=None):
    return [f for f in diagnose(snapshot_of(node), Settings(), verification) if f.severity != "note"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("export NCCL_DEBUG=INFO", "`export`"),
        ("NCCL_DEBUG = INFO", "spaces"),
        ('NCCL_P2P_DISABLE="1"', "quotes"),
        ("NCCL_P2P_LEVEL=NVL # safest", "comment"),
        ("NCCL_P2P_LEVEL=NVL\r", "Windows"),
        ("NCCL_P2P_DISABLE=true", "number 0"),
        ("NCCL_P2P_LEVEL=nvl", "unknown level"),
        ("nccl_debug=INFO", "capitals"),
        ("NCCL_DEBUG_FILE=$HOME/log", "no shell"),
        ("NCCL_ALGO=Tree", "the first wins"),
    ],
)
@pytest.mark.parametrize("path", [CONF, "/root/.nccl.conf"])
def test_a_misread_line_is_named(make_node, path, line, words):
    (finding,) = found(make_node("healthy", files={path: f"# site\nNCCL_ALGO=Ring\n{line}\n"}))
    assert (finding.cause, finding.severity) == ("nccl-conf", "warning")
    assert f"{path}: line 3" in finding.evidence
    assert words in finding.evidence


def test_sound_lines_raise_nothing(make_node):
    text = (
        "\n# a=b\n  # c\nNCCL_SOCKET_IFNAME=^docker,lo\nNCCL_IB_HCA==mlx5_0:1\nNCCL_P2P_LEVEL=4\nA=1\nA=1\n"
    )
    assert found(make_node("healthy", files={CONF: text})) == []


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/root/.nccl.conf", "NCCL_P2P_LEVEL=SYS"),
        ("/root/.bashrc", "export TOKEN=secret\n  export NCCL_P2P_LEVEL='SYS'  # why not"),
        ("/etc/environment", 'NCCL_P2P_LEVEL="SYS"'),
        ("/etc/profile.d/nccl.sh", "export NCCL_P2P_DISABLE=1"),
        (CONF, "NCCL_P2P_DISABLE=1\n"),
        (CONF, "NCCL_P2P_LEVEL=SYS\n"),
    ],
)
def test_what_overrides_the_profile_is_named(make_node, path, text):
    node = make_node("healthy", files={CONF: "NCCL_P2P_LEVEL=PHB\n"})
    declare(node, nccl_profile="nvlink-only")
    assert found(node) == []
    node.disk.write(path, text + (node.disk.read(path) or ""))
    (finding,) = found(node)
    assert f"in {path} overrides the profile nvlink-only" in finding.evidence
    assert "secret" not in snapshot_of(node).model_dump_json()


def test_a_jobs_own_environment_overrides_the_profile_too(make_node):
    node = make_node("healthy")
    declare(node, nccl_profile="no-p2p")
    (finding,) = found(node, Verification(result="pass", environment={"NCCL_P2P_DISABLE": "0"}))
    assert finding.evidence.startswith("NCCL_P2P_DISABLE=0 in the checks' environment")


def test_only_nccls_lines_leave_a_linked_file_in_the_logins_home(make_node):
    node = make_node("healthy", files={"/opt/dotfiles/nccl": "export NCCL_DEBUG=INFO\npassword\n"})
    node.disk.link("/root/.nccl.conf", "/opt/dotfiles/nccl")
    assert snapshot_of(node).nccl.user_files == {"/root/.nccl.conf": "export NCCL_DEBUG=INFO"}


def test_a_file_that_jobs_cannot_read_is_named(make_node):
    node = make_node("healthy", files={CONF: "NCCL_DEBUG=WARN\n"})
    node.disk.at(CONF).chmod(0o600)
    assert ["chmod" in finding.next_step for finding in found(node)] == [True]


@pytest.mark.parametrize(
    ("wanted", "matches"),
    [("en", True), ("=eno1", True), ("ib0,eno", True), ("=en", False), ("eth0", False), ("^en,lo", False)],
)
def test_the_socket_interface_must_exist(make_node, wanted, matches):
    findings = found(make_node("healthy", files={CONF: f"NCCL_SOCKET_IFNAME={wanted}\n"}))
    assert [(f.cause, f.severity) for f in findings] == ([] if matches else [("socket-interface", "fault")])


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/root/.nccl.conf", "NCCL_SOCKET_IFNAME=ib0\n"),
        ("/etc/profile.d/ib.sh", "if [ -e /sys/class/net/ib0 ]; then\n  export NCCL_SOCKET_IFNAME=ib0\nfi\n"),
    ],
)
def test_a_setting_that_may_reach_no_job_is_no_fault_of_the_node(make_node, path, text):
    (finding,) = found(make_node("healthy", files={path: text}))
    assert (finding.cause, finding.severity) == ("socket-interface", "warning")


def test_a_topology_file_is_left_in_peace_unless_it_is_gone(make_node):
    node = make_node("healthy", files={CONF: "NCCL_TOPO_FILE=/opt/topo.xml\n", "/opt/topo.xml": "<system/>"})
    assert found(node) == []
    node.disk.remove("/opt/topo.xml")
    assert ["names no file" in finding.evidence for finding in found(node)] == [True]
