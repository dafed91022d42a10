"""What makes a run private: the mechanism, its plan, its keys and its ledger. Importing it needs no torch."""

from hushgrad._privacy.mechanisms.choice import Choice
from hushgrad._privacy.mechanisms.correlated import CorrelatedDPSGD, variance_factor
from hushgrad._privacy.mechanisms.earlier import EarlierRun, distinct
from hushgrad._privacy.mechanisms.histograms import Histograms, tally
from hushgrad._privacy.mechanisms.keys import NOT_PICKLED, Keys, fingerprint, new_secret
from hushgrad._privacy.mechanisms.ledger import BACKENDS, UNRECORDED, Ledger, Stretch
from hushgrad._privacy.mechanisms.plan import LASTING_CAUTIONS, Mechanism, Plan, make_plan
from hushgrad._privacy.mechanisms.poisson import PoissonDPSGD
from hushgrad._privacy.mechanisms.scalars import noised
from hushgrad._privacy.mechanisms.selection import LABEL_DELTA_SHARE, Selection, one_row_each
from hushgrad._privacy.mechanisms.settings import CorrelatedNoise, PrivateLoss
