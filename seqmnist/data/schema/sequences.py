"""Schema inference for a table with one frame per row."""

from seqmnist.data.formats.table_spec import EMPTY, NUMBER, STRING
from seqmnist.data.schema import column_aliases, forecast_checks, id_columns, time_columns
from seqmnist.data.schema.column_profile import MAX_CATEGORIES
from seqmnist.data.schema.file_concatenation import join_consecutive_files
from seqmnist.data.schema.sentinels import check_sentinels
from seqmnist.data.schema.series import infer_forecast_series_roles, infer_series_roles
from seqmnist.data.schema.table_schema import FEATURE, LABEL, TARGET, TIME, UNUSED, TableSchema

CLASS_DIRECTORIES = "a folder per class"  # a stored value of `ColumnRoles.layout`


def infer_frame_roles(schema: TableSchema) -> None:
    """Assign the roles for --task frames, where each row is a whole series or one frame."""
    infer_series_roles(schema)
    if schema.layout:
        return
    _assign_by_names(schema, [FEATURE])
    unassigned = schema.get_unassigned()
    if not (schema.reference and _matches_reference(schema)):
        _assign_by_values(schema)
    elif (
        schema.context.is_labeled
        and schema.lacks_target
        and len(unassigned) == 1
        and schema.reference.layout != CLASS_DIRECTORIES
    ):
        schema.table.notes.append(f"column {schema.format_names(unassigned)} was read as the label")
        schema.assign_role(LABEL, unassigned)
    if not schema.get_columns(FEATURE):
        raise schema.make_error(
            "no column is left for features. To predict a series from its own past, use --task "
            "forecast."
        )


def _assign_by_values(schema: TableSchema) -> None:
    """Assign the remaining columns. With a model, enough of them are left for its features."""
    context = schema.context
    is_training = schema.reference is None
    missing_count = context.feature_count - len(schema.get_columns(FEATURE))

    def has_surplus() -> bool:
        label_count = context.is_labeled and schema.lacks_target
        return is_training or len(schema.get_unassigned()) > missing_count + label_count

    strings = schema.get_unassigned(STRING)
    if context.has_format_1_reference and missing_count and strings == schema.get_unassigned()[-1:]:
        schema.assign_default(LABEL, strings)  # format 1 has no categorical features
    if not is_training and has_surplus():
        schema.assign_role(UNUSED, filter(schema.is_row_index, schema.get_unassigned()[:1]))
    if has_surplus():
        id_columns.assign_id_by_runs(schema)
    if has_surplus():
        time_columns.assign_counter_columns(schema)
    if schema.lacks_target and (context.is_labeled or (missing_count and has_surplus())):
        _infer_label(schema)
    if is_training:
        _exclude_label_copies(schema)
    if len(schema.get_unassigned()) > missing_count:
        id_columns.assign_constant_columns(schema)
    if is_training or missing_count:
        _assign_features(schema)


def infer_forecast_roles(schema: TableSchema) -> None:
    """Assign the roles for --task forecast. By default, all numbers but date parts are targets."""
    infer_forecast_series_roles(schema)
    if schema.layout:
        return
    _assign_by_names(schema, [FEATURE, TARGET])
    if schema.table.files and not schema.get_columns(TIME) and not _matches_reference(schema):
        time_columns.assign_counter_columns(schema)
    join_consecutive_files(schema)
    if _matches_reference(schema):
        forecast_checks.check_unparsed_times(schema, schema.get_columns(TIME))
        return
    forecast_checks.check_header_has_no_times(schema)
    forecast_checks.check_years_ascend(schema)
    id_columns.assign_id_by_runs(schema, reject_inner=not schema.get_columns(TIME))
    time_columns.assign_counter_columns(schema)
    forecast_checks.check_unparsed_times(
        schema, schema.get_columns(TIME) or schema.get_unassigned(STRING)
    )
    id_columns.assign_constant_columns(schema)
    periods = list(filter(schema.is_discrete, schema.find_by_name(column_aliases.PERIOD)))
    numbers = schema.get_unassigned(NUMBER)
    schema.assign_default(TARGET, [c for c in numbers if c not in periods] or numbers)
    _assign_features(schema)
    if not schema.get_columns(TARGET):
        raise schema.make_error("it has no column of numbers to forecast. See --target-column.")


def _matches_reference(schema: TableSchema) -> bool:
    return bool(schema.reference_names) and not schema.context.has_format_1_reference


def _assign_by_names(schema: TableSchema, input_roles: list[str]) -> None:
    """Apply the reference, then assign the label, ids and times that their names identify."""
    missing_names = schema.apply_reference(input_roles)
    if missing_names and schema.reference and schema.reference.has_header and schema.table.header:
        raise schema.make_error(f"it lacks the feature columns {', '.join(missing_names[:9])}.")
    schema.assign_role(UNUSED, schema.get_unassigned(EMPTY), "it is empty")
    if schema.config.task == "frames":
        schema.assign_label_by_name()
    if not _matches_reference(schema):
        schema.load_values(schema.get_unassigned(NUMBER))
    id_columns.assign_ids_by_name(schema)
    time_columns.assign_time_columns(schema)
    if not schema.config.id_column and not _matches_reference(schema):
        id_columns.assign_ids_by_time(schema)


def _infer_label(schema: TableSchema) -> None:
    """Assign a categorical first or last column. Files in class directories may have none."""
    has_directories = len({path.parent for _, path in schema.table.files}) > 1
    columns = [
        column
        for column in schema.get_unassigned()
        if schema.get_stem(column) not in column_aliases.PERIOD
        and not _is_free_text(schema, column)
        and (schema.types[column] != STRING or schema.count_distinct(column) > 1)
    ]
    strings = [column for column in columns if schema.types[column] == STRING]
    starts_with_number = strings and schema.types[columns[0]] == NUMBER
    if starts_with_number and id_columns.is_constant_per_sequence(schema, columns[0]):
        del columns[0]  # such as a subject's number

    def is_candidate(column: int, neighbor: int) -> bool:
        if not schema.is_categorical(column) or schema.count_distinct(column) == 1:
            return False
        if (strings or has_directories) and id_columns.is_constant_per_sequence(schema, column):
            return False
        # Next to another column of a few integers, it is one of many such features.
        is_typical = schema.types[neighbor] == NUMBER and schema.is_categorical(neighbor)
        return not (strings and is_typical and len(columns) > 3)

    ends = zip(columns[:1] + columns[-1:], columns[1:2] + columns[-2:-1], strict=False)
    candidates = sorted({*strings, *(end for end, neighbor in ends if is_candidate(end, neighbor))})
    if len(columns) == 1 and schema.get_columns(FEATURE) and not has_directories:
        candidates = columns
    if not schema.are_equivalent(candidates):
        raise schema.make_ambiguity_error("label", candidates, "--label-column")
    label = (strings or candidates)[:1]
    if has_directories and label and not strings:
        raise schema.make_error(
            f"the label could be column {schema.format_names(label)}, or each file's directory. "
            "Give that column as --label-column or as --feature-column."
        )
    if label and label[0] in (columns[0], columns[-1]):
        schema.assign_role(LABEL, label)
    elif label or not has_directories:
        hint = " If each file has one class, put it in a directory named for that class."
        raise schema.make_error(
            "the label column is ambiguous. Give --label-column for classes, or "
            "--target-column for numbers. To predict a series from its own past, use --task "
            f"forecast.{hint if schema.table.files else ''}"
        )


def _exclude_label_copies(schema: TableSchema) -> None:
    """Make columns that map one-to-one to the label unused, since they would leak it."""
    for label in schema.get_columns(LABEL) if schema.row_count >= 20 else ():
        copies = [
            column
            for column in schema.get_unassigned()
            if len(set(schema.table.sample[column])) <= schema.count_distinct(label)
            and schema.is_discrete(column)
            and schema.are_equivalent([label, column])
        ]
        if copies != schema.get_unassigned():
            schema.assign_role(UNUSED, copies, "it duplicates the label; see --feature-column")


def _is_free_text(schema: TableSchema, column: int) -> bool:
    """Return whether `column` holds strings that are mostly empty or seldom repeat."""
    return schema.types[column] == STRING and (
        schema.is_mostly_empty(column) or not schema.is_categorical(column)
    )


def _assign_features(schema: TableSchema) -> None:
    """Make all unassigned columns features, except free text."""
    text_columns = [
        column
        for column in schema.get_unassigned(STRING)
        if _is_free_text(schema, column) or schema.count_distinct(column) > MAX_CATEGORIES
    ]
    for column in text_columns:
        fields = schema.get_fields(column)
        if 2 * sum(field.lstrip("+-<>~ ")[:1].isdecimal() for field in fields) > len(fields):
            schema.get_values(column)  # numbers with units: this raises, with the first one's line
    schema.assign_role(UNUSED, text_columns, "it holds free text")
    schema.assign_role(FEATURE, schema.get_unassigned())
    id_columns.check_id_spellings(schema)
    check_sentinels(schema, schema.get_columns(FEATURE, TARGET))
