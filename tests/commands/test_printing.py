import io
import re

import polars as pl

from tilebank.cli import MODULE_OF
from tilebank.commands.running import print_table

FRAME = pl.DataFrame({"id": ["=a", "b\x1b[2J", None], "p": [0.94228815, 1.234e-7, None], "x": [10240.0, 1.0, 0.0]})


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_terminal_gets_a_short_rounded_table_that_cannot_steer_it():
    print_table(FRAME, terminal := Terminal(), most=2)
    assert terminal.getvalue().splitlines() == [
        "id            p         x",
        "=a            0.942     10240.0",
        '"b\\u001b[2J"  1.23e-07  1.000',
        "... and 1 more row. Redirect the output to a file for all.",
    ]


def test_a_pipe_gets_every_row_and_digit():
    print_table(FRAME, pipe := io.StringIO(), most=2)
    assert pl.read_csv(pipe.getvalue().encode()).drop("id").equals(FRAME.drop("id"))


def test_the_help_lists_each_command_once_under_its_job(cli):
    text = cli("--help").stdout
    assert sorted(re.findall(r"^  ([a-z]+) {2,}", text, re.MULTILINE)) == sorted(MODULE_OF)
    assert "\nLearn:\n  train " in text
