from pathlib import Path

print("score", Path("out/score.txt").read_text())
