"""Measures `gpuconform fleet merge` on generated results, and checks that it finds the planted outliers."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click


@click.command()
@click.argument("sizes", nargs=-1, type=int, required=True)
@click.option("--per-node", default=8)
@click.option("--whole", is_flag=True, help="Whole results files and no summaries, at about 3 MB a GPU.")
def main(sizes: tuple[int, ...], per_node: int, whole: bool) -> None:
    """SIZES are numbers of GPUs. Peak memory is that of the largest process."""
    for gpus in sizes:
        with tempfile.TemporaryDirectory() as name:
            folder, generator = Path(name), Path(__file__).with_name("fleet_results.py")
            options = [f"--gpus={gpus}", f"--per-node={per_node}", *["--whole"] * whole]
            subprocess.run([sys.executable, generator, folder, *options], check=True)
            began = time.monotonic()
            command = [sys.executable, "-m", "gpuconform", "fleet", "merge", name, f"--out={name}"]
            _, _, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
            wall_s = time.monotonic() - began
            planted = json.loads((folder / "planted.json").read_text())
            findings = json.loads((folder / "fleet.json").read_text())["findings"]
            found = sorted([finding["uuid"] or "", finding["topic"]] for finding in findings if finding["drain"])
            sizes_kb = [path.stat().st_size / per_node / 1e3 for path in sorted((folder / "generated00000").iterdir())]
            print(
                f"  {usage.ru_utime + usage.ru_stime:.1f} s of CPU, {wall_s:.1f} s in all, "
                f"{usage.ru_maxrss * 1024 / 1e6:,.0f} MB; {' and '.join(f'{kb:,.0f}' for kb in sizes_kb)} kB a GPU; "
                f"{sum(outlier in found for outlier in planted)} of {len(planted)} planted, {len(findings)} findings",
                flush=True,
            )
            if found != planted or len(findings) != len(planted):
                sys.exit("the findings are not exactly the planted ones")


if __name__ == "__main__":
    main()
