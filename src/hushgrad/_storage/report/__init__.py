"""The privacy report: what a run has spent, for people and for programs. Nothing here imports torch."""

from hushgrad._storage.report.earlier import Earlier, is_counted, ledgers_beside, read_earlier, runs_in_folder
from hushgrad._storage.report.publishing import add_runs, beside_model, runs_behind
from hushgrad._storage.report.reading import CHECKPOINT_FOLDER, saved_report
from hushgrad._storage.report.report import FILE as REPORT_FILE
from hushgrad._storage.report.report import Report, checked_description, today, with_weights
from hushgrad._storage.report.statements import CAUTIONS
