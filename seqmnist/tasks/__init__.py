"""The task registry. See `base.Task` for what a task implements."""

from seqmnist.config import Config
from seqmnist.config.synthetic_problems import get_problem_task, parse_problem_name
from seqmnist.tasks.base import Task
from seqmnist.tasks.forecast import ForecastTask
from seqmnist.tasks.frames import FramesTask
from seqmnist.tasks.image import ImageTask
from seqmnist.tasks.language_model import LanguageModelTask
from seqmnist.tasks.regression import RegressionTask
from seqmnist.tasks.segment import SegmentTask
from seqmnist.tasks.synthetic import AddingTask, CopyingTask
from seqmnist.tasks.synthetic_tokens import SyntheticTokenTask
from seqmnist.tasks.tag import TagTask
from seqmnist.tasks.text import TextTask

TASK_CLASSES: dict[str, type[Task]] = {
    "image": ImageTask,
    "text": TextTask,
    "tag": TagTask,
    "segment": SegmentTask,
    "frames": FramesTask,
    "lm": LanguageModelTask,
    "forecast": ForecastTask,
}
_SYNTHETIC_TASK_CLASSES: dict[str, type[Task]] = {"adding": AddingTask, "copying": CopyingTask}


def make_task(config: Config) -> Task:
    """Return the task that `config.task`, `config.data` and `config.target` select."""
    if config.task == get_problem_task(config.data):
        if config.task == "tag":
            return SyntheticTokenTask(config)
        return _SYNTHETIC_TASK_CLASSES[parse_problem_name(config.data)](config)
    if config.target == "numbers":
        return RegressionTask(config)
    return TASK_CLASSES[config.task](config)
