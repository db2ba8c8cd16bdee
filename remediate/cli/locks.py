"""`remediate locks`: the locks of torch's extension builds, and whether a build still owns each."""

from argparse import Namespace

from remediate.cli import local, output
from remediate.cli.data import settings_from
from remediate.diagnosis.extension_locks import describe
from remediate.engine.extension_locks import remove_stale


def run(arguments: Namespace) -> int:
    settings, client = settings_from(arguments.data), local.this_machine()
    snapshot = client.probe(settings.nvml_timeout)
    if "extension_locks" in snapshot.unknown:
        raise ValueError(f"the caches could not be searched: {snapshot.unknown['extension_locks']}")
    if arguments.remove or settings.remove_stale_locks:
        findings = remove_stale(client, snapshot)
    else:
        findings = describe(snapshot.extension_locks)
    if arguments.json:
        output.print_json({"findings": output.dumped(findings)})
    elif findings:
        from remediate.report import terminal

        terminal.show_findings(findings, output.console())
    else:
        print("No extension lock was found.")
    return int(any(finding.severity != "note" and not finding.cured for finding in findings))
