import subprocess
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/ask_documents.py"


def test_it_answers_from_the_right_file(tmp_path):
    (tmp_path / "ferry.md").write_text("# Boats\n\nThe ferry to the island is called the Marigold.\n")
    (tmp_path / "town.txt").write_text("The bakery opens at six.\n\nThe lighthouse was built in 1887.\n")
    command = [sys.executable, EXAMPLE, tmp_path, "What is the ferry called?"]
    command += ["--model", "HuggingFaceTB/SmolLM2-135M-Instruct"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    answer, _, sources = printed.partition("Sources: ")
    assert "Marigold" in answer
    assert sources.startswith(str(tmp_path / "ferry.md"))
