"""Copy what `cil report` needs of a sweep's finished runs into benchmarks/results/runs/, under the same name.

python scripts/keep_results.py runs/small
"""

import argparse
import json
import shutil
from pathlib import Path

import yaml

ROOT = Path(__file__).resolve().parents[1]
KEPT = ROOT / "benchmarks" / "results" / "runs"


def keep(run: Path, target: Path) -> None:
    """Without the paths of the machine that it ran on."""
    config, results = yaml.safe_load((run / "config.yaml").read_text()), json.loads((run / "results.json").read_text())
    if results["status"] != "complete":
        print(f"{run} is unfinished, and was left out.")
        return
    config["data"]["path"] = results["settings"]["data"]["path"] = None
    if results.get("reused_from"):
        results["reused_from"] = Path(results["reused_from"]).name
    target.mkdir(parents=True, exist_ok=True)
    settings = yaml.safe_dump(config, sort_keys=False, default_flow_style=None, width=120)
    for name, text in ("config.yaml", settings), ("results.json", json.dumps(results) + "\n"):
        (target / name).write_text(text.replace(f"{ROOT}/", ""))  # from the paths of own code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder.resolve()
    for results in sorted(folder.glob("*/results.json")):
        keep(results.parent, KEPT / folder.name / results.parent.name)
    for labels in folder.glob("*.rows.json"):
        shutil.copy(labels, KEPT / folder.name)


if __name__ == "__main__":
    main()
