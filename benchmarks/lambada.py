"""GPT-2 in fp32 on all of LAMBADA, against the figure of lm-evaluation-harness. Needs transformers.

python benchmarks/lambada.py [TASK_FOLDER]
"""

import json
import subprocess
import sys
import tempfile

PUBLISHED = 32.56

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as workspace:
        command = [sys.executable, "-m", "ddpipe", "eval", "openai-community/gpt2", "--tasks", "lambada_openai"]
        command += ["--dtype", "float32", "--workspace", workspace, "--json"]
        command += ["--data", sys.argv[1]] if sys.argv[1:] else []
        result = json.loads(subprocess.check_output(command))["tasks"]["lambada_openai"]
    score = 100 * result["score"]
    print(f"{score:.2f} ± {100 * result['stderr']:.2f} on {result['examples']} examples; published {PUBLISHED}")
    sys.exit(abs(score - PUBLISHED) > 0.3 or not result["verified"])
