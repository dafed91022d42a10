"""Users' files, as rows and then as the examples of a task. Nothing here imports torch."""

from hushgrad._cli.files.cells import is_missing, label_of
from hushgrad._cli.files.examples import Examples, read_examples
from hushgrad._cli.files.formats import read_labels, read_lines, read_rows, read_table
from hushgrad._cli.files.roles import ROLES, TASKS, option_for
from hushgrad._cli.files.row import InputError, Row, Table, folded
from hushgrad._cli.files.writing import check_output, is_delimited, write_rows
