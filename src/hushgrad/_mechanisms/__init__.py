"""What makes a run private: the mechanism, its plan, its keys and its ledger. Importing it needs no torch."""

from hushgrad._mechanisms.choice import Choice
from hushgrad._mechanisms.correlated import CorrelatedDPSGD, variance_factor
from hushgrad._mechanisms.earlier import EarlierRun, distinct
from hushgrad._mechanisms.keys import NOT_PICKLED, Keys, fingerprint, new_secret
from hushgrad._mechanisms.ledger import BACKENDS, UNRECORDED, Ledger, Stretch
from hushgrad._mechanisms.plan import LASTING_CAUTIONS, Mechanism, Plan, make_plan
from hushgrad._mechanisms.poisson import PoissonDPSGD
from hushgrad._mechanisms.scalars import noised
from hushgrad._mechanisms.selection import Selection, label_counts
from hushgrad._mechanisms.settings import CorrelatedNoise, PrivateLoss
