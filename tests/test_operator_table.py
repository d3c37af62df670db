import runpy
from pathlib import Path


def test_the_page_of_operators_is_current():
    script = runpy.run_path(str(Path(__file__).parents[1] / "scripts/operator_table.py"))
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == script["page"](), "run python scripts/operator_table.py"
