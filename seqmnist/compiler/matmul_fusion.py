"""Rewrite a graph so that it has few, large matrix multiplications.

    concat(x, h) @ W + b  ->  x @ W[:I] + h @ W[I:] + b  ->  fused_matmul(b, x, W[:I], h, W[I:])

The middle form is the one that is differentiated, so a first layer computes no gradient for x.
Keras cells are written in that form, so both styles end as the same `fused_matmul`.
"""

from collections import Counter

from seqmnist.compiler.ir import Value, as_value, make_value, rewrite_graph, topological_sort
from seqmnist.compiler.ops import add_all
from seqmnist.compiler.simplify import simplify_value

_MAX_SPLIT_PARTS = 8  # a concat of more parts stays one operand


def split_matmul(value: Value) -> Value:
    """Distribute a matmul over a concatenated operand. This is a rule for `rewrite_graph`."""
    value = simplify_value(value)
    if value.operation != "matmul" or value.is_batch_invariant:
        return value
    operand, matrix = value.arguments
    if operand.operation != "concat" or len(operand.arguments) > _MAX_SPLIT_PARTS:
        return value
    terms = []
    start = 0
    for part in operand.arguments:
        terms.append(split_matmul(part @ matrix[start : start + part.width, :]))
        start += part.width
    return add_all(terms)


def simplify_and_fuse(results: list[Value]) -> dict[Value, Value]:
    """Return {result: its simplified form, in which every batched matmul is fused}."""
    simplified = rewrite_graph(results, simplify_value)
    fused = _fuse_matmuls([simplified[result] for result in results])
    return {result: fused[simplified[result]] for result in results}


def _fuse_matmuls(results: list[Value]) -> dict[Value, Value]:
    """Replace each sum of batched matmuls by one `fused_matmul`. Return {old value: new value}."""
    values = topological_sort(results)
    use_counts = Counter(results)
    use_counts.update(argument for value in values for argument in value.arguments)

    def is_fusible(term: Value, operation: str, root: Value) -> bool:
        return term.operation == operation and use_counts[term] == 1 and term.shape == root.shape

    def collect_terms(root: Value) -> list[Value]:
        """Flatten the nested additions under `root` that have no other user."""
        terms = []
        stack = list(reversed(root.arguments))
        while stack:
            term = stack.pop()
            if is_fusible(term, "add", root):
                stack += reversed(term.arguments)
            else:
                terms.append(term)
        return terms

    replacements: dict[Value, Value] = {}
    for value in values:
        terms: list[Value] = []
        matmuls: list[Value] = []
        if value.operation == "matmul" and not value.is_batch_invariant:
            matmuls = [value]
        elif value.operation == "add" and not value.is_batch_invariant:
            terms = collect_terms(value)
            matmuls = [term for term in terms if is_fusible(term, "matmul", value)]
        if not matmuls:
            replacements[value] = value.with_arguments(
                map(replacements.__getitem__, value.arguments)
            )
            continue
        bias = add_all([term for term in terms if term.is_batch_invariant] or [as_value(0.0)])
        bias = simplify_value(make_value("broadcast", bias, attributes=(1, value.width)))
        operands = [replacements[argument] for matmul in matmuls for argument in matmul.arguments]
        remaining = [
            replacements[term]
            for term in terms
            if not term.is_batch_invariant and term not in matmuls
        ]
        replacements[value] = add_all([make_value("fused_matmul", bias, *operands), *remaining])
    return replacements
