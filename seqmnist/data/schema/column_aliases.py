"""Common column names for each role, as `normalize_name` spells them."""

import re

LABEL = (
    "label", "labels", "class", "target", "class_index", "class_label", "class_name", "class_id",
    "标签", "类别", "分类",
)  # fmt: skip
CLASSES = (*(name for name in LABEL if name != "target"), "category", "activity")
LIKELY_LABEL = ("category", "digit", "sentiment", "intent", "topic", "tag", "activity")
POSSIBLE_LABEL = ("rating", "stars", "score", "polarity", "emotion")  # too ambiguous alone
TEXT = (
    "text", "sentence", "content", "review", "message", "question", "tweet", "body", "comment",
    "document", "title", "headline", "description", "summary", "subject", "abstract", "phrase",
    "文本", "内容", "标题", "句子",
)  # fmt: skip
METADATA = (
    "location", "place", "city", "country", "region", "coord", "timezone", "source", "device",
    "url", "link", "name", "id", "date", "time", "created", "language", "lang",
)  # fmt: skip
ROW_ID = ("id", "imageid", "image_id", "row_id", "uid", "uuid", "idx", "index", "row", "unnamed_0")
SEQUENCE = (
    "sequence", "seq", "recording", "series", "unique", "trial", "session", "episode", "segment",
    "unit", "engine", "run", "store", "item", "ticker", "symbol", "station", "sample", "epoch",
    "cycle",
)  # fmt: skip
GROUP = ("subject", "subj", "user", "participant", "person", "patient", "speaker", "volunteer")
TIME = (
    "timestamp",
    "time",
    "frame",
    "step",
    "timestep",
    "date",
    "datetime",
    "date_time",
    "ds",
    "hhmm",
)
LIKELY_TIME = ("t", "ts", "seconds", "elapsed", "epoch", "unix", "tick", "cycle", "sample")
_SPELLINGS = {
    "year": ("yr", "yyyy", "jahr", "年"), "quarter": ("qtr", "quartal"), "week": ("woche", "kw"),
    "month": ("mo", "mon", "mnth", "monat", "月"), "day": ("dy", "tag", "日"),
    "hour": ("hr", "stunde"), "minute": (), "second": (),
}  # fmt: skip
UNIT_BY_NAME = {name: unit for unit, others in _SPELLINGS.items() for name in (unit, *others)}
PERIOD = (*_SPELLINGS, "weekday", "period")
WORD = ("word", "token", "form", "words", "tokens", "char", "character")
TAG = ("tag", "tags", "label", "labels", "ner", "ner_tag", "ner_tags", "upos", "pos", "pos_tags")

_UNITS = r"(_(in|s|ms|us|ns|sec|secs|seconds|min|utc|local|time|stamp))+$"
_NUMBERING = r"_?(id|ids|no|nr|num|number|index|idx|name|code)$"


def strip_suffixes(name: str) -> str:
    """Return `name` without an id or unit suffix: subject for subject_id, time for time_ms."""
    return re.sub(_NUMBERING, "", re.sub(_UNITS, "", name)) or name
