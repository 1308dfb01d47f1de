"""The public names, which `splinterjax` gives out as its own."""

from splinterjax.decoys import DecoyRun, DecoyState, Stop, fit_decoy, init_decoy, step_decoy
from splinterjax.decoys.runs import Progress, TrainedDecoys, load_run, train_decoys
from splinterjax.decoys.schema import Target
from splinterjax.decoys.targets import fit_target
from splinterjax.kernels.runtime.references import references_only
from splinterjax.keys import secret_key
from splinterjax.schemes.lattice.scheme import Lattice
from splinterjax.schemes.matrix import splint_matrix
from splinterjax.schemes.protocol import Server, respond, unsplint
from splinterjax.schemes.splint import splint
from splinterjax.schemes.statistical.scheme import Statistical
from splinterjax.servers.database import Database
from splinterjax.servers.inverter import Inverter
from splinterjax.servers.items import ItemTable
from splinterjax.servers.sets import ItemSet
from splinterjax.service.client.jobs import run_job
from splinterjax.service.client.remote import connect
from splinterjax.service.server.editing import StoredTable
from splinterjax.service.server.records import RecordFile, Records
from splinterjax.service.server.start import serve
from splinterjax.service.server.state import State
from splinterjax.stats.distance import distance_correlation, distance_covariance
from splinterjax.stats.divergences import (
    kl_average,
    kl_coupled,
    kl_lower,
    kl_surrogate,
    kl_symmetric,
    kl_upper,
)
from splinterjax.stats.em.fit import MixtureFit, fit_mixture
from splinterjax.stats.linalg import logdet
from splinterjax.stats.mixture import Mixture, UnconstrainedMixture, random_mixture
from splinterjax.stats.private import PrivateClasses, fit_private_classes, fit_private_mixture
from splinterjax.stats.variation import TotalVariation, total_variation
from splinterjax.storage import load, save
from splinterjax.tables.decoy import TableDecoy
from splinterjax.tables.fit import TableWarning, fit_table
from splinterjax.tasks.inverse import inverse, solve
from splinterjax.tasks.lookup import contains, retrieve
from splinterjax.tasks.nearest import nearest
from splinterjax.tasks.products import inner_products

__all__ = [
    "Database",
    "DecoyRun",
    "DecoyState",
    "Inverter",
    "ItemSet",
    "ItemTable",
    "Lattice",
    "Mixture",
    "MixtureFit",
    "PrivateClasses",
    "Progress",
    "RecordFile",
    "Records",
    "Server",
    "State",
    "Statistical",
    "Stop",
    "StoredTable",
    "TableDecoy",
    "TableWarning",
    "Target",
    "TotalVariation",
    "TrainedDecoys",
    "UnconstrainedMixture",
    "connect",
    "contains",
    "distance_correlation",
    "distance_covariance",
    "fit_decoy",
    "fit_mixture",
    "fit_private_classes",
    "fit_private_mixture",
    "fit_table",
    "fit_target",
    "init_decoy",
    "inner_products",
    "inverse",
    "kl_average",
    "kl_coupled",
    "kl_lower",
    "kl_surrogate",
    "kl_symmetric",
    "kl_upper",
    "load",
    "load_run",
    "logdet",
    "nearest",
    "random_mixture",
    "references_only",
    "respond",
    "retrieve",
    "run_job",
    "save",
    "secret_key",
    "serve",
    "solve",
    "splint",
    "splint_matrix",
    "step_decoy",
    "total_variation",
    "train_decoys",
    "unsplint",
]
