"""Schema inference: assigning a role to each column of a table.

Every task applies the same sources, in this order:

1. the options, such as --label-column;
2. the reference roles, which are those of the training data;
3. the column names (`column_aliases.py`);
4. the column values (`column_profile.py`), where only one reading is possible.

Where two readings are possible, inference raises InputError and names the option that decides.
`table_schema.py` applies the first two sources. `pixels.py`, `texts.py`, `tokens.py`, `series.py`
and `sequences.py` apply the others, each for one table layout. The result is recorded in the file's
`FileSpec`, from which a stored run reads its own data with no inference.
"""
