"""Generate a project and run the converter in it, as a user would."""

import json
import subprocess
import sys

from tests.forking import run_cli


def generate(folder, family, name="MyPipeline"):
    """`family` is a key of the stored profiles."""
    like, _, edit = family.partition("-")
    finished = run_cli("new", "MyEditPipeline" if edit else name, "--like", like, "--out", folder)
    assert finished.code == 0, finished
    return folder


def converter(project):
    [script] = project.glob("examples/*/*/prepare_data.py")
    return script


def convert(project, raw, *options):
    command = [sys.executable, converter(project), raw, "--out", raw.parent / "out", *options]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def json_lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)
