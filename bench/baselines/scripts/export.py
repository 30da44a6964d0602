"""Convert a decoder for OpenVINO GenAI: export.py OUTPUT_DIRECTORY int8|int4|fp16 MODEL."""

import subprocess
import sys
from pathlib import Path

output_directory, weight_format, source = sys.argv[1:]
command = [str(Path(sys.executable).with_name("optimum-cli")), "export", "openvino", "-m", source]
command += ["--task", "text-generation-with-past", "--weight-format", weight_format]
subprocess.run(
    [*command, *["--group-size", "64"] * (weight_format == "int4"), output_directory], check=True
)
