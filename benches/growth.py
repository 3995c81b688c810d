"""`clicks` at many times its usual size: the peak, and the time per row beside the disk's own."""

import argparse
import os
import tempfile
import time

from common import (
    LOADER,
    MIB,
    QUERIES,
    print_heading,
    print_row,
    run_loader,
    table,
    warm,
    with_tables,
)


def disk_seconds_per_byte(folder: str, size: int = 2048 * MIB) -> tuple[float, float]:
    """Writing a file through to the disk, and reading it back with nothing of it cached."""
    chunk = os.urandom(8 * MIB)
    with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
        started = time.perf_counter()
        for _ in range(size // len(chunk)):
            file.write(chunk)
        os.fsync(file.fileno())
        written = time.perf_counter()
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        file.seek(0)
        reading = time.perf_counter()
        while file.read(len(chunk)):
            pass
        return (written - started) / size, (time.perf_counter() - reading) / size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=10, help="needs 4 GB of disk for each")
    args = parser.parse_args()
    folder = str(LOADER.parent)
    write, read = disk_seconds_per_byte(folder)
    print(f"The disk writes {1e-6 / write:.0f} MB/s and reads {1e-6 / read:.0f} MB/s.\n")
    print_heading("Rows", "Peak", "Spilled", "Time", "Per row", "The disk alone, per row")
    for scale in (1, args.scale):
        sql = f"{with_tables(QUERIES['clicks'], scale)} ORDER BY random()"
        warm([table("clicks", scale)])
        stats = run_loader(sql, "--memory", "256MiB", "--spill-dir", folder)
        rows, spilled = stats["rows"], stats["memory"]["spilled_bytes"]
        print_row(
            f"{rows:,}",
            f"{stats['peak_mib']:.0f} MiB",
            f"{spilled / 1e9:.1f} GB",
            f"{stats['seconds']:.1f} s",
            f"{stats['seconds'] / rows * 1e9:.0f} ns",
            f"{spilled * (write + read) / rows * 1e9:.0f} ns",
        )


if __name__ == "__main__":
    main()
