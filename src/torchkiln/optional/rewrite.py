"""Wraps the imports of optional modules in one file, and leaves every other byte as it was."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import libcst as cst
import libcst.matchers as m
from libcst.helpers import get_full_name_for_node

from torchkiln.optional import stand_in

_ERROR = "_import_error"
_CALLS_STAND_IN = m.Call(func=m.Name(stand_in.NAME))
_GIVES_UP = m.Raise() | m.Call(func=m.Name("exit") | m.Attribute(attr=m.Name("exit")))
_CATCHES_MISSING = m.OneOf(*map(m.Name, ("ImportError", "ModuleNotFoundError", "Exception", "BaseException")))
_LOADERS = ("importlib.import_module", "import_module", "__import__")

Statement = cst.SimpleStatementLine | cst.BaseCompoundStatement


@dataclass(frozen=True)
class Rewritten:
    """`notes` are what the rewrite could not make safe."""

    source: bytes
    notes: tuple[str, ...]


def rewrite(source: bytes, modules: Collection[str]) -> Rewritten:
    tree = cst.parse_module(source)
    wrapper = _Wrapper(modules, tree)
    changed = tree.visit(wrapper)
    body = list(changed.body)
    uses = [index for index, statement in enumerate(body) if m.findall(statement, _CALLS_STAND_IN)]
    if uses and not any(
        m.matches(statement, m.FunctionDef(name=m.Name(stand_in.NAME))) for statement in body
    ):
        blank = [cst.EmptyLine(indent=False)] * 2
        function = cst.parse_statement(stand_in.SOURCE).with_changes(leading_lines=blank if uses[0] else [])
        user = body[uses[0]]
        body[uses[0] : uses[0] + 1] = [
            function,
            user.with_changes(leading_lines=[*blank, *user.leading_lines]),
        ]
    result = changed.with_changes(body=body).bytes if uses else source
    return Rewritten(result, tuple(wrapper.notes))


class _Wrapper(cst.CSTTransformer):
    def __init__(self, modules: Collection[str], tree: cst.Module) -> None:
        self.notes: list[str] = []
        self._modules = {name.lower() for name in modules}
        self._tree = tree
        # Imports for which the tree has a fallback of its own, and those that are wrapped already.
        self._guarded: set[cst.CSTNode] = set()
        self._done: set[cst.CSTNode] = set()

    def visit_Try(self, node: cst.Try) -> None:
        imports = m.findall(node.body, m.Import() | m.ImportFrom())
        if any(m.findall(handler, _CALLS_STAND_IN) for handler in node.handlers):
            self._done.update(imports)
        elif any(map(_falls_back, node.handlers)):
            deferred = m.findall(node.body, m.FunctionDef())
            later = {
                found for function in deferred for found in m.findall(function, m.Import() | m.ImportFrom())
            }
            self._guarded.update(set(imports) - later)

    def leave_SimpleStatementLine(
        self, original_node: cst.SimpleStatementLine, updated_node: cst.SimpleStatementLine
    ) -> cst.BaseStatement | cst.FlattenSentinel[cst.BaseStatement]:
        lines = self._split(original_node.body, updated_node.body, updated_node.trailing_whitespace)
        if not lines:
            return updated_node
        return cst.FlattenSentinel(
            [lines[0].with_changes(leading_lines=updated_node.leading_lines), *lines[1:]]
        )

    def leave_SimpleStatementSuite(
        self, original_node: cst.SimpleStatementSuite, updated_node: cst.SimpleStatementSuite
    ) -> cst.BaseSuite:
        lines = self._split(original_node.body, updated_node.body, updated_node.trailing_whitespace)
        return cst.IndentedBlock(lines) if lines else updated_node

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        if get_full_name_for_node(original_node.func) in _LOADERS and original_node.args:
            name = original_node.args[0].value
            if isinstance(name, cst.SimpleString) and self._optional(str(name.evaluated_value)):
                self.notes.append(
                    f"{self._tree.code_for_node(original_node)} is a call, and was left as it is."
                )
        return updated_node

    def _optional(self, dotted: str | None) -> str | None:
        top = (dotted or "").partition(".")[0]
        return top if top.lower() in self._modules else None

    def _split(
        self,
        originals: Sequence[cst.BaseSmallStatement],
        statements: Sequence[cst.BaseSmallStatement],
        end: cst.TrailingWhitespace,
    ) -> list[Statement]:
        """One line for each statement, with optional imports wrapped; nothing if there is no such import."""
        parts = [
            (part, None if original in self._done else self._module_of(part), original in self._guarded)
            for original, statement in zip(originals, statements, strict=True)
            for part in self._parts(statement)
        ]
        if not any(module for _, module, _ in parts):
            return []
        lines: list[Statement] = []
        for index, (part, module, guarded) in enumerate(parts, start=1):
            line = cst.SimpleStatementLine(
                [part.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)],
                trailing_whitespace=end if index == len(parts) else cst.TrailingWhitespace(),
            )
            lines.append(self._wrap(line, part, module, guarded=guarded) if module else line)
        return lines

    def _parts(self, statement: cst.BaseSmallStatement) -> list[cst.BaseSmallStatement]:
        """`import a, b` as two imports, if either is optional."""
        if isinstance(statement, cst.Import) and any(
            self._optional(a.evaluated_name) for a in statement.names
        ):
            return [
                cst.Import([alias.with_changes(comma=cst.MaybeSentinel.DEFAULT)]) for alias in statement.names
            ]
        return [statement]

    def _module_of(self, statement: cst.BaseSmallStatement) -> str | None:
        if isinstance(statement, cst.Import):
            return self._optional(statement.names[0].evaluated_name)
        if isinstance(statement, cst.ImportFrom) and statement.module and not statement.relative:
            return self._optional(get_full_name_for_node(statement.module))
        return None

    def _wrap(
        self, line: cst.SimpleStatementLine, statement: cst.BaseSmallStatement, module: str, *, guarded: bool
    ) -> cst.Try:
        aliases = statement.names if isinstance(statement, cst.Import | cst.ImportFrom) else ()
        if isinstance(aliases, cst.ImportStar):
            self.notes.append(f"The names that `from {module} import *` gives have no stand-in.")
            aliases = ()
        bound = [alias.evaluated_alias or alias.evaluated_name.partition(".")[0] for alias in aliases]
        handling = [" = ".join([*bound, f'{stand_in.NAME}("{module}", {_ERROR})'])]
        if guarded:
            # The tree's own fallback then serves a broken module as it does a missing one.
            handling.append(
                f'raise ModuleNotFoundError("{module} is unusable", name="{module}") from {_ERROR}'
            )
        handler = cst.ExceptHandler(
            cst.IndentedBlock([cst.parse_statement(text) for text in handling]),
            type=cst.Name("Exception"),
            name=cst.AsName(cst.Name(_ERROR)),
        )
        return cst.Try(cst.IndentedBlock([line]), [handler])


def _falls_back(handler: cst.ExceptHandler) -> bool:
    catches = handler.type is None or bool(m.findall(handler.type, _CATCHES_MISSING))
    return catches and not m.findall(handler.body, _GIVES_UP)
