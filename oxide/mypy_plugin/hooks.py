"""Where mypy calls the plugin. Each hook is thin, and `session.py` does the work."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from mypy.checker_state import checker_state
from mypy.errors import Errors
from mypy.nodes import (
    CallExpr,
    Context,
    Expression,
    IndexExpr,
    MemberExpr,
    MypyFile,
    OpExpr,
    RefExpr,
    TypeInfo,
    UnaryExpr,
)
from mypy.nodes import TypeAlias as AliasNode
from mypy.operators import reverse_op_method_names
from mypy.options import Options
from mypy.plugin import (
    AnalyzeTypeContext,
    AttributeContext,
    FunctionContext,
    FunctionSigContext,
    MethodContext,
    MethodSigContext,
    Plugin,
    ReportConfigContext,
)
from mypy.typeanal import TypeAnalyser
from mypy.types import (
    AnyType,
    FunctionLike,
    Instance,
    NoneType,
    Type,
    TypeOfAny,
    TypeType,
    UnboundType,
    UnionType,
    get_proper_type,
)

from oxide.compiler.types import Scalar
from oxide.mypy_plugin import files, groups, launches, reporting, stubs, widths
from oxide.mypy_plugin.widths import BUFFER, CLAIMS, SLICES

if TYPE_CHECKING:
    from oxide.mypy_plugin.session import Session

_Call: TypeAlias = FunctionContext | MethodContext

_DEVICE = "oxide.lang.marks.device"
_DECORATORS = (
    "oxide.runtime.kernels.kernel",
    "oxide.runtime.kernels.KernelDecorator.__call__",
    "oxide.runtime.kernels.DeclaredKernelDecorator.__call__",
    _DEVICE,
    "oxide.patterns.stencils.stencil",
    "oxide.patterns.stencils.StencilDecorator.__call__",
    "oxide.patterns.ring.kernels.ring_kernel",
    "oxide.patterns.ring.kernels.RingKernelDecorator.__call__",
)
_LAUNCHERS = ("oxide.runtime.launches.Launch", launches.DECLARED, launches.STENCIL)
_BARE_CALL = "oxide.runtime.kernels.Kernel.__call__"
_LAUNCHES = (
    *(f"{owner}.{name}" for owner in _LAUNCHERS for name in ("__call__", "lazy")),
    *(f"oxide.patterns.ring.kernels.RingKernel.{name}" for name in ("start", "start_paused")),
)
_GENERIC = ("scalars.cast", "memory.SharedArray", "memory.DynamicSharedArray", "memory.LocalArray")
"""What takes a TypeVar as an argument."""
_CLUES = re.compile(b"oxide|kernel|stencil")


class OxidePlugin(Plugin):
    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._session: Session | None = None
        self._errors: Errors | None = None
        self._seen: dict[str, set[int]] = {}
        """By module, the line of each `def` whose decorator mypy has checked."""
        self._swept: dict[str, set[int]] = {}
        """And of each kernel whose decorator it did not."""
        self._hooks: dict[str, Callable[[Any], Type]] = {
            **{name: functools.partial(self._decorator, name == _DEVICE) for name in _DECORATORS},
            **dict.fromkeys(_LAUNCHES, self._launch),
            **{f"oxide.lang.{name}": self._generic for name in _GENERIC},
            **{f"{BUFFER}.{name}": self._allocation for name in ("zeroed", "empty", "from_host")},
            **{f"{owner}.{name}": self._release for owner in (BUFFER, *CLAIMS) for name in ("free", "__exit__")},
            _BARE_CALL: self._bare_call,
            f"{BUFFER}.__getitem__": self._view,
            f"{BUFFER}.astype": self._conversion,
            "oxide.runtime.signatures.takes_any_array": lambda call: call.arg_types[0][0],
        }

    @property
    def session(self) -> Session:
        if self._session is None:
            from oxide.mypy_plugin.session import Session

            assert self._modules is not None
            self._session = Session(self.options, self._modules, self.lookup_fully_qualified)
        return self._session

    def _wanted(self, errors: Errors) -> bool:
        """Whether anyone will see the current file's errors. oxide's own kernels are left to its tests."""
        self._errors = errors
        return errors.file not in errors.ignored_files and not files.is_oxide(errors.current_module() or "")

    # Staleness.

    def report_config_data(self, ctx: ReportConfigContext) -> object:
        return files.digest(self.options, ctx.id, ctx.path)

    def get_additional_deps(self, file: MypyFile) -> list[tuple[int, str, int]]:
        # mypy has just parsed the file, which in its daemon means that what was read before may be out of date.
        self._session = None
        self._seen.pop(file.fullname, None)
        self._swept.pop(file.fullname, None)
        return []

    def get_additional_indirect_deps(self, file: MypyFile) -> set[str]:
        """mypy calls this once it has checked a module."""
        errors, imports_kernels = self._errors, False
        if errors and not file.is_stub and errors.file == file.path and self._wanted(errors):
            self._sweep(errors, file)
            imports_kernels = self._launches_exist() and self.session.check_importer(errors)
        if self.options.fine_grained_incremental or self.options.cache_fine_grained:
            files.mark(self.options, file, self.lookup_fully_qualified)
        concerned = imports_kernels or file.fullname in self._seen or file.fullname in self._swept
        return self.session.modules_reached(file.fullname) if concerned and self._session else set()

    # Kernels.

    def _decorator(self, is_helper: bool, call: _Call) -> Type:
        errors = call.api.msg.errors
        if self._wanted(errors):
            has_function = bool(call.args and call.args[0]) and call.callee_arg_names[0] in (None, "function")
            scope = self.session.check_decorator(errors, call.context, is_helper, has_function)
            self._seen.setdefault(errors.current_module() or "", set()).add(scope.node.lineno if scope else 0)  # type: ignore[union-attr]
            self._depend(errors.current_module() or "", errors.current_target() or "")
        return call.default_return_type

    def _depend(self, module: str, target: str) -> None:
        assert self._modules is not None
        if module in self._modules:
            self._modules[module].plugin_deps.setdefault(files.trigger(module), set()).add(target)

    def _sweep(self, errors: Errors, file: MypyFile) -> None:
        """Check the kernels for which no hook fired: in untyped functions, or under another name for the decorator."""
        module = file.fullname
        if module in self._seen or _CLUES.search(files.read(self.options, file.path) or b""):
            for line, target in self.session.sweep(errors, self._seen.get(module, ())):
                self._swept.setdefault(module, set()).add(line)
                self._depend(module, target)

    def _generic(self, call: _Call) -> Type:
        reporting.allow_type_variables(call.api.msg.errors, call.context.line, call.context.end_line or 0)
        # With a TypeVar, a cast gives whatever type is wanted of it.
        unknown = call.callee_arg_names[0] != "dtype" and widths.is_any(call.default_return_type)
        return (call.api.type_context[-1] if unknown else None) or call.default_return_type

    # Element types.

    def get_type_analyze_hook(self, fullname: str) -> Callable[[AnalyzeTypeContext], Type] | None:
        return functools.partial(self._annotation, fullname) if fullname in SLICES or fullname == BUFFER else None

    def _annotation(self, fullname: str, ctx: AnalyzeTypeContext) -> Type:
        api, written, symbol = ctx.api, ctx.type, self.lookup_fully_qualified(fullname)
        assert isinstance(api, TypeAnalyser) and symbol and isinstance(symbol.node, TypeInfo)
        kind = api.analyze_type_with_type_info(symbol.node, written.args, written, written.empty_tuple_index)
        errors: Errors = api.api.errors  # type: ignore[attr-defined]
        if self._wanted(errors) and (swept := self._swept.get(errors.current_module() or "")):
            # The daemon is rechecking some code, and has forgotten its errors. It will not sweep again.
            self.session.recheck(errors, written.line, swept)
        array = get_proper_type(kind)
        if not isinstance(array, Instance) or len(written.args) != 1 or not isinstance(written.args[0], UnboundType):
            return kind
        element = api.lookup_qualified(written.args[0].name, written, suppress_errors=True)
        width = self._named_width(element.node if element else None)
        # `DeviceBuffer[float]` is any kind of float, but a kernel's `Slice[float]` holds f64.
        if width is None or (width.weak and fullname == BUFFER):
            return kind
        return widths.with_width(self.lookup_fully_qualified, array, width)

    def _named_width(self, node: object) -> Scalar | None:
        if isinstance(node, TypeInfo):
            return widths.scalar_of(Instance(node, [])) if not node.defn.type_vars else None
        if not isinstance(node, AliasNode):
            return None
        if width := widths.named(node.fullname):
            return width
        width = widths.scalar_of(node.target)
        return self.session.width_of_alias(node.module, node.name) if width and width.weak else width

    def _allocation(self, call: _Call) -> Type:
        errors, buffer = call.api.msg.errors, get_proper_type(call.default_return_type)
        if not self._wanted(errors) or not isinstance(buffer, Instance) or len(call.args[0]) != 1:
            return call.default_return_type
        copied = call.callee_arg_names[0] == "array"
        first = self.session.operand(errors, None, call.args[0][0], call.arg_types[0][0])
        sources = [widths.of_array(self.lookup_fully_qualified, kind) if kind else None for kind in first.possible]
        ranks, kinds = ({getattr(source, part, None) for source in sources} for part in ("rank", "width"))
        rank = (ranks.pop() if len(ranks) == 1 else None) if copied else stubs.rank_of(first)
        self.session.note_rank(errors, call.context, rank)
        self.session.note_vetted(errors, call.context)
        width = kinds.pop() if copied and len(kinds) == 1 else None
        if call.args[1]:
            width = self.session.width_of_argument(errors, call.context, call.args[1][0])
        return widths.with_width(self.lookup_fully_qualified, buffer, width) if width else buffer

    def _conversion(self, call: _Call) -> Type:
        errors, buffer = call.api.msg.errors, get_proper_type(call.default_return_type)
        if not self._wanted(errors) or not isinstance(buffer, Instance) or len(call.args[0]) != 1:
            return call.default_return_type
        width = self.session.width_of_argument(errors, call.context, call.args[0][0])
        return widths.with_width(self.lookup_fully_qualified, buffer, width) if width else buffer

    def _numpy(self, function: str, call: _Call) -> Type:
        """Takes from what NumPy's stubs infer all that is not certain, since a launch would be blamed for it."""
        lookup, result, errors = self.lookup_fully_qualified, call.default_return_type, call.api.msg.errors
        width, sized = None, False
        for expressions, kinds in zip(call.args, call.arg_types, strict=True):
            if len(expressions) == 1 and _may_be_sized(expressions[0], kinds[0]):
                # The stubs take `dtype=f32` for `dtype=float`.
                node = expressions[0].node if isinstance(expressions[0], RefExpr) else None
                width, sized = widths.named(node.fullname) if node else None, True
                result = widths.with_dtype(lookup, result, width)
        if function == "__getitem__" and (element := widths.scalar_of(result)) and self._launches_exist():
            # In device code every number is one of Python's to a checker.
            on_device = self.session.is_device_code(errors, call.context.line)
            return widths.builtin_for(lookup, element) if on_device else result
        made = widths.of_array(lookup, result)
        if made is None or (made.width is None and made.rank is None) or not self._launches_exist():
            return result
        if files.is_oxide(errors.current_module() or "") or "-packages" in errors.file:
            return result
        starred = any(kind.is_star() for kinds in call.arg_kinds for kind in kinds)
        if starred and function != "reshape":
            self.session.note_vetted(errors, call.context)
            return widths.only(lookup, result, made, widths.ArrayInfo(None, None))
        given = _operands(function, call, lookup)
        types = [one for name, one, _ in given if name == "dtype"] or [one for _, one, _ in given[1:2]]
        if types and not sized:
            width = self.session.width_of_argument(errors, call.context, types[0])
        operands = [self.session.operand(errors, *one) for one in given]
        sure = stubs.certain(lookup, function, made, operands, width)
        result = widths.only(lookup, result, made, sure._replace(rank=None) if starred else sure)
        # In an assignment, mypy takes the element type from the variable rather than from `dtype`.
        named = width and any(name == "dtype" for name, _, _ in given)
        self.session.note_vetted(errors, call.context, widths.with_dtype(lookup, result, width) if named else None)
        return result

    def _launches_exist(self) -> bool:
        return _DEVICE.rpartition(".")[0] in (self._modules or ())

    # Launches and lifetimes.

    def get_method_signature_hook(self, fullname: str) -> Callable[[MethodSigContext], FunctionLike] | None:
        if fullname == _BARE_CALL:
            return self._bare_signature
        return self._launch_signature if fullname in _LAUNCHES else None

    def _bare_signature(self, ctx: MethodSigContext) -> FunctionLike:
        """It takes anything, so that there is one error, and the code after it is still checked."""
        anything = AnyType(TypeOfAny.special_form)
        return ctx.default_signature.copy_modified(arg_types=[anything, anything], ret_type=NoneType())

    def _bare_call(self, call: MethodContext) -> Type:
        if self._wanted(call.api.msg.errors):
            self.session.refuse_bare_call(call.api.msg.errors, call.context)
        return call.default_return_type

    def _launch_signature(self, ctx: MethodSigContext) -> FunctionLike:
        parameters = launches.parameters_of(ctx.type)
        anything = ctx.api.named_generic_type("builtins.object", [])
        return launches.lenient(ctx.default_signature, parameters, anything) if parameters else ctx.default_signature

    def _launch(self, call: MethodContext) -> Type:
        parameters = launches.parameters_of(call.type)
        if parameters and len(call.args) == len(parameters.arg_types) + 2 and self._wanted(call.api.msg.errors):
            self.session.check_launch(call.api.msg.errors, call, parameters)
        return call.default_return_type

    def _is_group(self, fullname: str) -> bool:
        symbol = self.lookup_fully_qualified(fullname) if self._launches_exist() else None
        return groups.is_constructor(symbol and symbol.node)

    def _on_host(self, errors: Errors, node: Context) -> bool:
        return not files.is_oxide(errors.current_module() or "") and not self.session.is_device_code(errors, node.line)

    def get_function_signature_hook(self, fullname: str) -> Callable[[FunctionSigContext], FunctionLike] | None:
        return self._group_signature if self._is_group(fullname) else None

    def _group_signature(self, ctx: FunctionSigContext) -> FunctionLike:
        if not self._on_host(ctx.api.msg.errors, ctx.context):
            return ctx.default_signature
        return groups.on_the_host(ctx.default_signature, ctx.api.named_generic_type("builtins.object", []))

    def _group(self, call: FunctionContext) -> Type:
        if self._wanted(errors := call.api.msg.errors) and self._on_host(errors, call.context):
            self.session.check_group(errors, call)
        return call.default_return_type

    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        return self._field if self._is_group(fullname.rpartition(".")[0]) else None

    def _field(self, ctx: AttributeContext) -> Type:
        """On the host, a slice is whatever array was given for it."""
        is_array = groups.mentions_slices(ctx.default_attr_type) and self._on_host(ctx.api.msg.errors, ctx.context)
        return AnyType(TypeOfAny.special_form) if is_array else ctx.default_attr_type

    def _release(self, call: MethodContext) -> Type:
        if self._wanted(call.api.msg.errors):
            self.session.check_release(call.api.msg.errors, call.context)
        return call.default_return_type

    def _view(self, call: MethodContext) -> Type:
        if self._wanted(call.api.msg.errors):
            self.session.note_view(call.api.msg.errors, call.context)
        return call.default_return_type

    def get_function_hook(self, fullname: str) -> Callable[[Any], Type] | None:
        if self._errors is None and checker_state.type_checker:
            self._errors = checker_state.type_checker.msg.errors
        if fullname.startswith("numpy."):
            return functools.partial(self._numpy, fullname.rpartition(".")[2])
        if fullname.startswith("oxide.lang.") and fullname.endswith(".view"):
            return self._generic
        return self._hooks.get(fullname) or (self._group if self._is_group(fullname) else None)

    get_method_hook = get_function_hook


def _operands(function: str, call: _Call, lookup: widths.Lookup) -> list[tuple[str | None, Expression, Type]]:
    """Each argument with its parameter's name and its type, after the array whose method is called."""
    given = [
        (name, expression, kind)
        for name, expressions, kinds in zip(call.callee_arg_names, call.args, call.arg_types, strict=True)
        for expression, kind in zip(expressions, kinds, strict=True)
    ]
    if not isinstance(call, MethodContext) or not widths.of_array(lookup, call.type):
        return given
    match call.context:
        case CallExpr(callee=MemberExpr(expr=owner)) | IndexExpr(base=owner) | UnaryExpr(expr=owner):
            return [(None, owner, call.type), *given]
        case OpExpr(left=owner, right=other) if given:
            owner, other = (other, owner) if function in reverse_op_method_names else (owner, other)
            return [(None, owner, call.type), (None, other, given[0][2])]
    return given


def _may_be_sized(expression: Expression, kind: Type) -> bool:
    """Whether it is a class that mypy takes for `int`, `float` or `complex`, and is not written as one."""
    kind = get_proper_type(kind)
    if isinstance(kind, UnionType):
        return any(_may_be_sized(expression, item) for item in kind.items)
    if isinstance(kind, FunctionLike) and kind.is_type_obj():
        made: Type = Instance(kind.type_object(), [])
    elif isinstance(kind, TypeType):
        made = kind.item
    else:
        return False
    builtin = isinstance(made := get_proper_type(made), Instance) and made.type.module_name == "builtins"
    return builtin and not (isinstance(expression, RefExpr) and expression.fullname.startswith("builtins."))
