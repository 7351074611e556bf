"""All of the core that an application, such as the ComfyUI nodes, may import. It is not a public interface."""

from ..kernels.low_rank.float32 import Float32LowRank
from ..kernels.low_rank.launcher import LowRank
from .api.controls import Controls, Job, Stored
from .api.marking import look_up_on_cpu
from .api.offloading import offload
from .backends import Backend, backend_for, resolve_device
from .base.cache_folder import CACHE_VARIABLE, cache_folder
from .base.errors import BudgetTooSmallError, CheckpointError
from .base.layout import Layout, is_plain, plain_parts, with_parts
from .base.names import named_modules, plain_name
from .base.overrides import NotCopied, Override, PlainState
from .base.priority import Priority
from .base.scope import Scope
from .base.sizes import AUTO, FORMS, GIB, MIB, Size, format_size, parse_size
from .base.subclassing import mark_as_parameter
from .base.system_ram import fits_in_ram, system_ram
from .base.variables import from_settings
from .base.watched import mend_broken_parameters, set_data
from .doctor.examination import Diagnosis, Finding, diagnose
from .encodings import cache_listing
from .encodings.base import Encoding, Product, ReadRows
from .encodings.cache import LIMIT_VARIABLE as CACHE_LIMIT_VARIABLE
from .encodings.cache import CacheBusyError
from .encodings.choices import ENCODINGS, UNENCODED, Choice, encoding_named
from .encodings.eight_bit import eight_bit_for
from .encodings.gguf import block_sizes, gguf_kind, gguf_rows, tensor_of, with_gguf_spec
from .encodings.marlin import marlin_product, marlin_product_in_bf16
from .encodings.on_card import float32_low_rank_kernels, low_rank_kernels
from .encodings.tensor import EncodedWeight
from .engine.forwards import PURE_LAYERS_FROM, SHORTCUTS
from .files.checkpoint import Checkpoint, open_checkpoint, read_checkpoint
from .files.file_map import FileMap, FileSpan, changed_error, files_of, locate, reading
from .files.file_versions import file_version
from .files.gguf_file import PLAIN_KINDS, GgufFile, GgufTensor, is_gguf, open_gguf
from .files.shards import is_index, open_shards, whole_of
from .files.spill import spilled
from .files.spill_file import sweep_leftovers
from .files.tensor_index import TensorIndex, files_holding
from .files.torch_file import with_values
from .insight.advice import Headroom, Remedy, best_remedy
from .insight.insight import Moment
from .insight.outlook import Limit, Outlook
from .insight.report import Report
from .model.converting import Conversion
from .model.quantizing import encoded_layers
from .model.sites import PLAIN_DTYPE_ATTRIBUTE
from .model.tables import gather_before_forward, plain_rows
from .planner.job import FEWEST_PASSES_TO_DISPLACE
from .ram.locked_pages import locked_by_all_models
from .ram.share import ApplicationRam, unlocked_available
from .streaming.stopwatch import Times
from .vram.allowance import DEFAULT_KEEP_FREE, Budget
from .vram.arbiter import Arbiter, arbiter_for
from .weights.placeholder import is_left_over, own_copy_of
from .weights.recipe import Branch, Patch, Recipe
