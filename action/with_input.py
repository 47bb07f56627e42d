"""Runs a command with the words of $INPUT as further arguments. They are split as a shell would."""

import os
import re
import shlex
import sys

text = re.sub(r"(?m)(^|\s)#.*|\\\n", " ", os.environ["INPUT"])  # comments, and continued lines
try:
    words = shlex.split(text)
except ValueError as error:
    sys.exit(f"Cannot split the input {os.environ['INPUT']!r}: {error}.")
os.execvp(sys.argv[1], [*sys.argv[1:], *words])
