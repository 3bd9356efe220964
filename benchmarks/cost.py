"""The manual's table of estimates, from `ddpipe plan`.

    python benchmarks/cost.py CORPUS TOKENIZER

The corpus only gives the masked baseline its documents' lengths.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def main(corpus, tokenizer):
    header = ["Model", "Longest", "H100s", "GB per GPU", "Context parallel ranks", "Context-parallel steps"]
    header += ["Tokens/s", "Hours", "GPU-hours", "Concat-and-chunk", "Masked concat"]
    print(f"| {' | '.join(header)} |\n|---{'|--:' * (len(header) - 1)}|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recipe.json")
        for preset in ("1b", "7b"):
            for longest in (2**13, 2**15, 2**17):
                recipe = {
                    "data": {"tokenizer": tokenizer, "sources": [{"path": corpus}]},
                    "layout": {"max_length": longest},
                    "schedule": {"tokens_per_step": 2**22, "tokens": 2**37, "mixture": "equal"},
                    "model": {"preset": preset},
                }
                path.write_text(json.dumps(recipe))
                for gpus in (8, 64, 512):
                    command = ["plan", path, "--gpus", str(gpus), "--gpu", "h100", "--json", "--workspace", folder]
                    printed = subprocess.check_output([sys.executable, "-m", "ddpipe", *command])
                    estimate = json.loads(printed)["estimate"]
                    assert all(method["fits"] for method in (estimate, *estimate["baselines"].values()))
                    cells = [preset, f"{longest // 1024}k", gpus, f"{estimate['memory'] / 1e9:.0f}"]
                    cells += [estimate["lengths"][str(longest)]["ranks_per_row"], f"{estimate['shared_steps']:.0%}"]
                    cells += [f"{float(f'{estimate[key]:.3g}'):,.9g}" for key in ("tokens_per_s", "hours", "gpu_hours")]
                    cells += [f"{other['hours'] / estimate['hours']:.2f}" for other in estimate["baselines"].values()]
                    print(f"| {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main(*(str(Path(argument).resolve()) for argument in sys.argv[1:]))
