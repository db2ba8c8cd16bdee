"""Findings about NCCL's settings: what it misreads, what overrides ours, and values that cannot work."""

from collections.abc import Iterator

from remediate.diagnosis.evidence import Evidence
from remediate.model import Finding, Severity
from remediate.nccl import conf
from remediate.nccl.managed import CONF, Managed
from remediate.util.text import listed

JOB = "the checks' environment"


def misread_settings(evidence: Evidence) -> Iterator[Finding]:
    state = evidence.snapshot.nccl
    for path, text in {CONF: state.files.get(CONF, ""), **state.user_files}.items():
        if problems := _misread_lines(text, Managed.within(text).variables):
            yield _of_conf(
                f"NCCL misreads {path}: {listed(problems, 5, '; ')}",
                "Write each as NAME=value, once, with no quotes, spaces, `export` or comment.",
            )
    if state.private:
        yield _of_conf(f"only its owner's jobs can read {CONF}", f"Run `chmod a+r {CONF}`.")


def _misread_lines(text: str, ours: dict[str, str]) -> list[str]:
    problems, winners = [], conf.variables(text)
    for line in conf.lines(text):
        problem = conf.misreading(line.name, line.value)
        if line.name not in ours and winners.get(line.name, line.value) != line.value:
            problem = problem or "an earlier line sets it, and the first wins"
        if problem:
            problems.append(f"line {line.number}, {line.text[:80]!r} ({problem})")
    return problems


def overridden_settings(evidence: Evidence) -> Iterator[Finding]:
    ours = Managed.on(evidence.snapshot.nccl)
    wanted = ours.variables
    for place, variables in _sources(evidence):
        winners = [name for name in wanted if variables.get(name, wanted[name]) != wanted[name]]
        if "NCCL_P2P_LEVEL" in wanted and conf.disables_p2p(variables) and not conf.disables_p2p(wanted):
            winners.append("NCCL_P2P_DISABLE")
        if winners:
            what = f"the profile {ours.profile}" if ours.profile else "p2p_nccl_env"
            settings = ", ".join(f"{name}={variables[name]}" for name in dict.fromkeys(winners))
            yield _of_conf(
                f"{settings} in {place} overrides {what}", "Remove it there, unless that is meant."
            )


def named_files(evidence: Evidence) -> Iterator[Finding]:
    result = evidence.measured
    # The verifier may take a failure at NCCL's start for a crash or for an obstacle.
    cannot_start = evidence.nccl_crashes or (
        result.cause == "check-not-run" and result.nccl_version is not None
    )
    for place, variables in _sources(evidence):
        for name in "NCCL_GRAPH_FILE", "NCCL_TOPO_FILE":
            file = evidence.snapshot.nccl.named_files.get(variables.get(name, ""))
            if file is None:
                continue
            setting, is_graph = f"{name}={variables[name]} in {place}", name == "NCCL_GRAPH_FILE"
            # NCCL works the topology out where that file is missing, but a bad graph stops it.
            stops = is_graph and cannot_start and _applies(evidence, place, name, variables[name])
            if not file.exists:
                severity: Severity = "fault" if stops else "warning"
                yield _of_conf(f"{setting} names no file", "Correct or remove that line.", severity)
            elif is_graph and file.gpus:
                yield _of_conf(
                    f"{setting} fixes NCCL's routes for {file.gpus} GPUs, so a job on fewer fails",
                    "Remove that line, or set it only for jobs on all the GPUs. Keep NCCL_TOPO_FILE.",
                    "fault" if stops and file.gpus > 2 else evidence.suspicion,
                )


def socket_interface(evidence: Evidence) -> Iterator[Finding]:
    interfaces = evidence.snapshot.interfaces
    for place, variables in _sources(evidence) if interfaces else ():
        wanted = variables.get("NCCL_SOCKET_IFNAME", "")
        # NCCL ignores a value of one character.
        if len(wanted) > 1 and not any(conf.selects_interface(wanted, name) for name in interfaces):
            certain = _applies(evidence, place, "NCCL_SOCKET_IFNAME", wanted)
            yield Finding.graded(
                evidence.certainty if certain else "warning",
                "socket-interface",
                f"NCCL_SOCKET_IFNAME={wanted!r} in {place} matches none of this node's interfaces "
                f"({listed(interfaces)})",
                "Name an interface that exists, or remove the setting.",
            )


def p2p_off(evidence: Evidence) -> Iterator[Finding]:
    """Remind the user of a setting that keeps NCCL off P2P, so that it does not outlive its reason."""
    for place, variables in _sources(evidence):
        if place in (CONF, JOB) and conf.limits_p2p(variables):
            name = "NCCL_P2P_DISABLE" if conf.disables_p2p(variables) else "NCCL_P2P_LEVEL"
            yield Finding.note(
                "nccl-p2p-limited",
                f"{name}={variables[name]} in {place} keeps some or all of NCCL's traffic off P2P",
                "It costs bandwidth, and protects no direct copy. Remove it once it is not needed.",
            )


def hidden_from_pods(evidence: Evidence) -> Iterator[Finding]:
    """Report a workaround that our checks have and pods lack, since a pass with it says nothing of them."""
    state = evidence.snapshot.nccl
    variables = conf.variables(state.files.get(CONF, ""))
    if evidence.serves_pods and (conf.limits_p2p(variables) or Managed.on(state).profile_variables):
        yield Finding.fault(
            "pods",
            f"pods do not read {CONF}, which sets {listed(variables)}",
            "Give these variables to your pods, and name pods in p2p_acknowledged. Or take them out.",
        )


def _sources(evidence: Evidence) -> list[tuple[str, dict[str, str]]]:
    """List each place that sets variables, with those that it sets."""
    state = evidence.snapshot.nccl
    scripted = {item for variables in state.exports.values() for item in variables.items()}
    inherited = {
        name: value for name, value in evidence.measured.environment.items() if (name, value) not in scripted
    }
    files = [*state.user_files.items(), (CONF, state.files.get(CONF, ""))]
    # NCCL 2.30 copes with Windows line endings, so we do too.
    in_files = [(path, conf.variables(text.replace("\r\n", "\n"))) for path, text in files]
    return [(JOB, inherited), *state.exports.items(), *in_files]


def _applies(evidence: Evidence, place: str, name: str, value: str) -> bool:
    """Whether a setting is sure to reach the job. A script may be conditional, and a home another user's."""
    is_read = place in (CONF, "/etc/environment") or place.endswith(f"/{evidence.measured.user}/.nccl.conf")
    return is_read or evidence.measured.environment.get(name) == value


def _of_conf(evidence: str, advice: str, severity: Severity = "warning") -> Finding:
    return Finding.graded(severity, "nccl-conf", evidence, advice)
