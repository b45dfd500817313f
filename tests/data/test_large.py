"""Large files take other routes, through pyarrow and through mapped files, and must give the same rows."""

import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toys import Toy

import offbeat
from offbeat import InputError
from offbeat.data import arrow_csv, delimited, large_arrays, limits, text
from offbeat.data.demos.config import DemoConfig
from offbeat.data.demos.reading import read_data

ROWS = 12_000
pytestmark = pytest.mark.filterwarnings("ignore::offbeat.errors.Notice")


def read(data, **settings):
    return read_data(data, DemoConfig(**settings), reads_outcomes=True).dataset


def csv_lines():
    rng = np.random.default_rng(0)
    cells = zip(
        rng.normal(size=ROWS), rng.choice(["up", '"down, a bit"'], ROWS), rng.integers(3, size=ROWS), strict=True
    )
    return [",episode,x,trend,action,reward\n"] + [
        f"{n},{n // 70:03d},{x},{trend},{action},{0.5 if n > 9000 else 0}\n"
        for n, (x, trend, action) in enumerate(cells)
    ]


@pytest.fixture
def both_ways(monkeypatch):
    """Read lines with pyarrow and then without. An error counts as a result."""
    monkeypatch.setattr(text, "_BYTES_PER_BATCH", 20_000)
    monkeypatch.setattr(delimited, "_BATCHES_FOR_ARROW", 2)
    monkeypatch.setattr(delimited, "_LINES_BEFORE_ARROW", 500)

    def outcome(**settings):
        try:
            dataset = read("big.csv", **settings)
        except InputError as error:
            return str(error)
        return dataset.fingerprint(), dataset.counts, dataset.obs_layout.space

    def run(lines, **settings):
        Path("big.csv").write_text("".join(lines))
        parsed, parse = [], arrow_csv.parse_lines
        monkeypatch.setattr(arrow_csv, "parse_lines", lambda lines, *rest: parsed.append(lines) or parse(lines, *rest))
        with_arrow = outcome(**settings)
        monkeypatch.setattr(delimited, "_LINES_BEFORE_ARROW", 10 * ROWS)
        assert len(parsed) > 3 and with_arrow == outcome(**settings)
        return with_arrow

    return run


@pytest.mark.parametrize("drops", [False, True])
@pytest.mark.parametrize(
    "line",
    [
        "",
        "\n",
        ",,,,,\n",
        ",episode,x,trend,action,reward\n",
        "8000,114,oops,up,1,0\n",
        "8000,114,,up,1,0\n",
        "8000,114,NA,up,1,0\n",
        "8000,114,1_1,up,1,0\n",
        "8000,114,0.5, up,0x1,0\n",
        "8000,114,0.5,up,1,0,7\n",
        '8000,114,0.5,"up,1,0\n',
        '8000,114,0.5,"two\nlines",1,0\n',
    ],
)
def test_pyarrow_reads_a_csv_file_as_the_careful_reader_does(both_ways, line, drops):
    lines = csv_lines()
    both_ways([*lines[:8000], line, *lines[8000:]], drop_bad_rows=drops)


@pytest.mark.parametrize(("end", "rows"), [("12000,171,0.5,up,1,0.5", ROWS + 1), ("12000,171,0.", ROWS)])
def test_a_last_line_may_be_cut_off(both_ways, end, rows):
    assert both_ways([*csv_lines(), end])[1]["rows"] == rows


@pytest.fixture
def little_memory(monkeypatch):
    def shrink():
        monkeypatch.setattr(large_arrays, "MAX_BYTES_IN_MEMORY", 200_000)
        monkeypatch.setattr(large_arrays, "_BYTES_PER_CHUNK", 100_000)
        monkeypatch.setattr(limits, "MAX_DATASET_BYTES", 100)

    return shrink


def write_parquet(name, rows, seed):
    rng = np.random.default_rng(seed)
    obs, counts = rng.normal(size=(rows + 1, 200)).astype(np.float32), pa.array([*range(rows - 1), None])

    def lists(values):
        return pa.FixedSizeListArray.from_arrays(values.ravel(), 200)

    columns = {"x": lists(obs[:-1]), "next_x": lists(obs[1:]), "y": counts.cast("int32"), "next_y": np.arange(rows) + 1}
    steps = {"action": rng.integers(3, size=rows), "reward": rng.random(rows), "episode": np.arange(rows) // 50}
    pq.write_table(pa.table(columns | steps), name)
    return name


def test_parquet_larger_than_the_limit_is_mapped_and_gives_the_same_rows(little_memory):
    files = [write_parquet(f"{seed}.parquet", 30_000, seed) for seed in range(2)]
    in_memory = read(files, drop_bad_rows=True)
    little_memory()
    tracemalloc.start()
    mapped = read(files, drop_bad_rows=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mapped.fingerprint() == in_memory.fingerprint() and mapped.counts["dropped_rows"] == 2
    assert peak < in_memory.obs[0].nbytes / 3


def test_more_files_are_mapped_than_the_usual_limit_lets_a_process_open(little_memory):
    resource = pytest.importorskip("resource")
    files = [write_parquet(f"{seed}.parquet", 100, seed) for seed in range(40)]
    little_memory()
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 20, before[1]))
    try:
        assert read(files, drop_bad_rows=True).counts["rows"] == 40 * 99
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_every_command_learns_from_mapped_data(little_memory):
    recording = offbeat.record(lambda obs: 1, env=lambda: Toy(3), episodes=4, out="played-v0")
    name = write_parquet("wide.parquet", 1000, seed=0)
    little_memory()
    assert offbeat.inspect(recording).rows == 12
    assert offbeat.clone(name, drop_bad_rows=True, steps=2, progress=False).details["rows"] == 999
    assert offbeat.offline(name, drop_bad_rows=True, steps=2, validation=0, progress=False).details["rows"] == 999
