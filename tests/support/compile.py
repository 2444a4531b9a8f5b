"""The compiler's stages, for tests that look at the IR."""

from oxide.compiler.ir.verifier import verify
from oxide.compiler.launch import KernelOptions
from oxide.compiler.pipeline import KernelSource
from oxide.compiler.types import ArrayType, Constant, Scalar, Struct, TupleType


def source_of(kernel):
    """The `KernelSource` of an `@ox.kernel`, or of a plain function."""
    return (
        KernelSource(kernel._function, kernel._options, kernel._entry)
        if hasattr(kernel, "forall")
        else KernelSource(kernel, KernelOptions())
    )


def specialize(kernel, *argument_types, **constants):
    """The `Program` for these types. By default they come from the annotations, and keywords give `Const` values."""
    source = source_of(kernel)
    if not argument_types:
        argument_types = tuple(_declared(parameter, constants) for parameter in source.parameters())
    program = source.specialize(argument_types)
    verify(program.kernel)
    return program


def lower(kernel, *argument_types, **constants):
    """Verified, simplified and lowered IR that has passed every rule but the race proof."""
    return specialize(kernel, *argument_types, **constants).kernel


def subject(kernel, *argument_types, **constants):
    """The same as the race proof sees it."""
    return specialize(kernel, *argument_types, **constants)._subject


def _declared(parameter, constants):
    if parameter.name in constants:
        return Constant.of(constants[parameter.name])
    assert isinstance(parameter.type, Scalar | Struct | TupleType), f"give the type of {parameter.name}"
    is_array = parameter.kind == "array"
    return ArrayType(parameter.access, parameter.rank, parameter.type, parameter.claim) if is_array else parameter.type
