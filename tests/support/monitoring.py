"""The chart's alerts and dashboard, and promtool to run their queries."""

import json
import subprocess

import yaml

from tests.support.paths import ROOT

FILES = ROOT / "deploy/helm/ascend-store/files"
(GROUP,) = yaml.safe_load((FILES / "alerts.yaml").read_text())["groups"]
RULES = {rule["alert"]: rule for rule in GROUP["rules"]}
DASHBOARD = json.loads((FILES / "dashboard.json").read_text())


def series(name, labels):
    return name + "{" + ", ".join(f"{key}={json.dumps(v)}" for key, v in labels.items()) + "}"


def promtool_test(folder, tests, rules=""):
    """Run `promtool test rules` on these test groups, with one sample a minute."""
    (folder / "rules.yaml").write_text(rules)
    tests = [{"interval": "1m", **test} for test in tests]
    (folder / "tests.yaml").write_text(json.dumps({"rule_files": ["rules.yaml"], "tests": tests}))
    command = ["promtool", "test", "rules", folder / "tests.yaml"]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
