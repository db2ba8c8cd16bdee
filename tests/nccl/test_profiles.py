import shutil

import pytest

from remediate.engine.config import parse_settings
from remediate.model.snapshot import Snapshot
from remediate.nccl import profiles

SITE = "# ours\nNCCL_P2P_LEVEL=PXB\n{% if nvlink %}\n  NCCL_DEBUG=WARN\n{% endif %}\n"


def loaded(folder):
    return parse_settings({"p2p_nccl_templates": folder})


def rendered(name, folder):
    return profiles.named(name, loaded(folder), profiles.SAMPLE_NODE).variables


def complaint(**settings):
    with pytest.raises(ValueError) as caught:
        parse_settings({f"p2p_{name}": value for name, value in settings.items()})
    return str(caught.value)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("site.conf.j2", SITE.encode()),
        ("site.j2", SITE.replace("\n", " \r\n").encode("utf-8-sig")),
        ("site.conf", SITE.rstrip().encode("utf-16")),
        ("site.jinja2", SITE.replace("ours", "caf\xe9").encode("cp1252")),
    ],
)
def test_own_templates_are_read_however_they_were_saved(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    (tmp_path / "README.md").write_text("{% not a template")
    expected = {"NCCL_P2P_LEVEL": "PXB", "NCCL_DEBUG": "WARN"}
    assert rendered("site", tmp_path) == rendered("site", tmp_path / name) == expected


def test_own_templates_replace_and_include_others(tmp_path):
    (tmp_path / "_base.j2").write_text("NCCL_IB_DISABLE=1")
    (tmp_path / "debug.conf.j2").write_text('{% include "_base.j2" %}{% include "no-p2p.conf.j2" %}')
    assert rendered("debug", tmp_path) == {"NCCL_IB_DISABLE": "1", "NCCL_P2P_DISABLE": "1"}
    assert "_base" not in [profile.name for profile in profiles.every(loaded(tmp_path), profiles.SAMPLE_NODE)]


@pytest.mark.parametrize("include", ['"parts/intel.txt"', '"parts/" ~ cpu_vendor ~ ".txt"'])
def test_all_that_a_template_includes_is_read_with_the_settings(tmp_path, include):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/intel.txt").write_text("NCCL_IB_DISABLE=1")
    (tmp_path / "parts/logo.png").write_bytes(b"\0\1")
    (tmp_path / "site.j2").write_text(f"{{% include {include} %}}")
    settings = loaded(tmp_path / "site.j2")
    shutil.rmtree(tmp_path)
    assert profiles.named("site", settings, profiles.SAMPLE_NODE).variables == {"NCCL_IB_DISABLE": "1"}


def test_what_a_node_says_cannot_add_a_variable(tmp_path):
    (tmp_path / "site.j2").write_text("# for {{ hostname }}\nNCCL_DEBUG=WARN\n")
    node = profiles.node_facts(Snapshot(hostname="a\nLD_PRELOAD=/tmp/x.so\x0cA=1"), ())
    assert profiles.named("site", loaded(tmp_path), node).variables == {"NCCL_DEBUG": "WARN"}


@pytest.mark.parametrize(
    ("typed", "meant"), [("no_p2p", "no-p2p"), ("NVLink", "nvlink-only"), ("Auto", "auto"), ("../x", "")]
)
def test_an_unknown_profile_suggests_the_nearest(typed, meant):
    assert f"is not a profile; did you mean {meant}" in complaint(nccl_profile=typed)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("A=1\n{% if nvlink %}", "site.j2, line 2: Unexpected end of template"),
        ("A=1\nB={{ gpu_count }}", "line 2: 'gpu_count' is undefined; a template may use hostname"),
        ('{% include "nope.j2" %}', "there is no template nope.j2"),
        ('{% include "site.j2" %}', "recursion"),
        ("A={{ 1 // 0 }}", "by zero"),
        ("export NCCL_DEBUG=INFO", "`export` becomes part of the name"),
        ("NCCL_P2P_LEVEL=nvl", "an unknown level is ignored"),
        ("NCCL_P2P_DISABLE={{ nvlink }}", "True is read as the number 0"),
        ("NCCL_DEBUG=INFO\nNCCL_DEBUG=WARN", "the first assignment wins"),
        ("NCCL_DEBUG=INFO\u200b", "printable ASCII"),
        ("\0\1\2", "is not text"),
    ],
)
def test_a_broken_template_is_named_even_if_another_is_chosen(tmp_path, text, words):
    (tmp_path / "site.j2").write_text(text)
    message = complaint(nccl_templates=tmp_path, nccl_profile="debug")
    assert words in message
    assert "site.j2" in message


@pytest.mark.parametrize(
    ("names", "words"),
    [([], "holds no template"), (["a.j2", "a.conf.j2"], "both define"), (["auto.j2"], "other than auto")],
)
def test_a_folder_that_cannot_be_meant_is_refused(tmp_path, names, words):
    for name in names:
        (tmp_path / name).write_text("A=1")
    assert words in complaint(nccl_templates=tmp_path)
    assert "No such file" in complaint(nccl_templates=tmp_path / "missing")


def test_a_variable_that_nccl_would_misread_is_refused():
    assert "write 1" in complaint(nccl_env={"NCCL_P2P_DISABLE": "true"})
