"""The plugins that guard memory."""

from observatory.engine.training_plugin import Plugins
from observatory.memory.breakdown.plugin import MemoryBreakdown
from observatory.memory.evaluation import EvaluationRecovery
from observatory.memory.fatal import FatalOom
from observatory.memory.kernel_watch import KernelWatch
from observatory.memory.language_loss import LanguageLoss
from observatory.memory.operator_retry import OperatorRetry
from observatory.memory.plan import MemoryPlan
from observatory.memory.pressure import PressureWatch
from observatory.memory.recovery import OomRecovery
from observatory.memory.retained import EarlierRuns
from observatory.memory.streamed_steps import StreamedRanks, StreamedSteps
from observatory.memory.transfer import BatchTransfer

IN_ANY_LOOP: Plugins = (PressureWatch, OperatorRetry, MemoryPlan, MemoryBreakdown, LanguageLoss, FatalOom, EarlierRuns)
# These run a micro-batch again, so it must be one call of the framework's.
WITH_REPLAY: Plugins = (OomRecovery, BatchTransfer, EvaluationRecovery, KernelWatch, StreamedSteps, StreamedRanks)
