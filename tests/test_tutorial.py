import re
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image

from tests.forking import run_cli

ROOT = Path(__file__).parents[1]


def test_every_command_of_the_tutorial_works_in_order(engine, tmp_path):
    page = (ROOT / "docs/tutorial.md").read_text()
    (tmp_path / "raw.jsonl").write_text(re.search("```json\n(.*?)```", page, re.DOTALL)[1])
    for name in ("sky.png", "lake.png"):
        Image.radial_gradient("L").save(tmp_path / name)
    for line in "".join(re.findall("```console\n(.*?)```", page, re.DOTALL)).splitlines():
        program, *arguments = shlex.split(line)
        if program == "python":
            subprocess.run([sys.executable, *arguments], cwd=tmp_path, check=True)
        else:
            finished = run_cli(*arguments, cwd=tmp_path)
            assert finished.code == 0, (line, finished)
    assert (tmp_path / "run/metrics.jsonl").exists()


def test_links_between_pages_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
