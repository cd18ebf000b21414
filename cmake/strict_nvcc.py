"""Runs nvcc, and fails where ptxas reports lost performance, which it prints as mere information.

The usual causes are wgmma instructions that had to be serialised and an ignored setmaxnreg.
"""

import subprocess
import sys

if __name__ == "__main__":
    run = subprocess.run(sys.argv[1:], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    print(run.stdout, end="")
    sys.exit(run.returncode or int("Potential Performance Loss" in run.stdout))
