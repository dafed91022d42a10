"""From a sample's indices to batches: splitting it among the ranks, reading items and collating them."""

from hushgrad._data.held_out import check_held_out
from hushgrad._data.loader import BatchSource, MicroBatches, MicroBatchLoader
from hushgrad._data.order import OrderWatch, require_same_order
from hushgrad._data.ordinary import Loaded, collated_from, load_both, only_draws
from hushgrad._data.people import PerPerson, grouping_of, reader_for, rows_of
from hushgrad._data.reader import Collate, Load, PublicSize, Reader, dataset_size
from hushgrad._data.repeats import require_distinct
from hushgrad._data.splitting import RankShard, split_sample
from hushgrad._data.survey import ladder_of
