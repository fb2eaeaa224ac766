"""The --help layout of commands that take the training options: grouped, common ones first."""

import itertools
import re

import click

from seqmnist.config import OPTIONS, TASK_DESCRIPTIONS

_COMMON_HEADING = "Common options"
_COMMAND_HEADING = "This command"
_FLAG_COLUMN_WIDTH = 26


def group_options_by_heading(
    command: click.Command, task: str | None
) -> dict[str, list[click.Option]]:
    """Return {heading: options} for `command`, in display order.

    If `task` is given, omit the options of other tasks, and list those exclusive to it first.
    """
    task_heading = f"Only for --task {task}"
    groups: dict[str, list[click.Option]] = {
        task_heading: [],
        _COMMON_HEADING: [],
        _COMMAND_HEADING: [],
    }
    for parameter in command.params:
        if not isinstance(parameter, click.Option) or parameter.hidden:
            continue
        option = OPTIONS.get(str(parameter.name))
        if option is None:
            heading = _COMMAND_HEADING
        elif task is not None and not option.applies_to(task):
            continue
        elif option.tasks == (task,):
            heading = task_heading
        elif option.is_common:
            heading = _COMMON_HEADING
        else:
            heading = option.help_group
        groups.setdefault(heading, []).append(parameter)
    return {heading: options for heading, options in groups.items() if options}


class TrainingCommand(click.Command):
    """A command with grouped help. `--task T --help` omits the options of other tasks."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Store the value of --task in `ctx.meta`, since --help runs before options are parsed."""
        tokens = [token.lower() for argument in args for token in argument.split("=", 1)]
        for flag, value in itertools.pairwise(tokens):
            if flag == "--task" and value in TASK_DESCRIPTIONS:
                ctx.meta["task"] = value
        return super().parse_args(ctx, args)

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        task = ctx.meta.get("task")
        if task:
            with formatter.section("Task"):
                formatter.write_dl([(task, TASK_DESCRIPTIONS[task])])
        else:
            with formatter.section("Tasks"):
                formatter.write_dl(list(TASK_DESCRIPTIONS.items()))
            formatter.write_paragraph()
            formatter.write_text(
                "Brackets list the tasks that an option applies to. To see only one task's "
                f"options, run: {ctx.command_path} --task text --help"
            )
        for heading, options in group_options_by_heading(self, task).items():
            rows = [_format_help_row(option, ctx, task) for option in options]
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=_FLAG_COLUMN_WIDTH)


def _format_help_row(option: click.Option, ctx: click.Context, task: str | None) -> tuple[str, str]:
    """Return (flag, help text). The flag is padded so that all sections are aligned."""
    flag, help_text = option.get_help_record(ctx) or ("", "")
    if option.secondary_opts:
        flag = f"--[no-]{option.opts[0].removeprefix('--')}"
    if task and option.name in OPTIONS:
        help_text = re.sub(r" \[[a-z, ]+\]$", "", help_text)  # remove the list of tasks
    return flag.ljust(_FLAG_COLUMN_WIDTH), help_text
