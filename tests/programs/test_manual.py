import pkgutil
import re

import pytest

import lightning_inputgrad
from lightning_inputgrad import ops
from tests.support.commands import ROOT, run_python, run_script

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
}
# These start processes of their own, as they do for a reader.
LAUNCHING = {"docs/tutorial.md", "docs/remote.md", "docs/notebooks.md"}


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page], re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if page.startswith("docs") and blocks_of(page)])
def test_the_python_blocks_of_a_page_run_as_one_script(page, tmp_path):
    script = tmp_path / "page.py"
    # A reader trains the hard PDE for a minute.
    script.write_text("\n".join(blocks_of(page)).replace("STEPS = 2000", "STEPS = 20"))
    if page in LAUNCHING:
        codes, output = run_python([script])
        assert codes == [0], output
    else:
        assert "Traceback" not in run_script(script, ranks=2 if "devices=2" in PAGES[page] else 1)


def test_each_block_of_the_readme_runs_alone(tmp_path):
    scripts = [tmp_path / f"block{number}.py" for number in range(2)]
    for script, block in zip(scripts, blocks_of("README.md"), strict=True):
        script.write_text(block)
    codes, output = run_python(*([script] for script in scripts))
    assert codes == [0, 0], output


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", PAGES[page], flags=re.DOTALL)
    for file, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", prose):
        target = (ROOT / page).parent / file if file else ROOT / page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_public_module():
    public = {module.name for module in pkgutil.iter_modules(lightning_inputgrad.__path__) if module.name[0] != "_"}
    listed = re.findall(r"^::: lightning_inputgrad\.?(\w*)$", PAGES["docs/reference.md"], re.MULTILINE)
    assert set(listed) == {"", *public}


@pytest.mark.parametrize("page", PAGES)
def test_the_operators_that_a_page_names_exist(page):
    assert set(re.findall(r"`ops\.(\w+)[`(]", PAGES[page])) <= set(ops.__all__)


def test_the_version_is_that_of_the_project():
    assert f'\nversion = "{lightning_inputgrad.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
