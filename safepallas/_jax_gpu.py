"""The private JAX imports and version differences that only the GPU needs."""

from collections.abc import Sequence
from secrets import token_hex
from typing import Any

import jax
from jax._src.pallas.mosaic_gpu.core import UnswizzleRef, UntilingTransform
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import TransformedRef
from jax.experimental.mosaic.gpu import fragmented_array, utils
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, vector

__all__ = ["InterpretGPUParams", "arith", "ir", "llvm", "utils", "vector"]

ACCUMULATOR_LAYOUT = fragmented_array.WGMMA_LAYOUT_ACC_32BIT
LANE_SEMANTICS = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane, unsafe_no_auto_barriers=True)
"""No layout inference, and no barriers but those that the kernel asks for."""


def swizzled(swizzle: int | None) -> tuple[Any, ...]:
    """The transforms of a ref in shared memory."""
    return (plgpu.SwizzleTransform(swizzle),) if swizzle else ()  # type: ignore[abstract, unused-ignore]


def ref_type(transforms: tuple[Any, ...], write: bool) -> Any:
    """From 0.12, inline MLIR must declare that it does not write an input."""
    return plgpu.RefType(transforms, write=write) if jax.__version_info__ >= (0, 12) else plgpu.RefType(transforms)


def call_external(name: str, inputs: Sequence[Any]) -> Any:
    """Calls a function whose result has the type of its first operand, declaring it if need be."""
    module: Any = ir.InsertionPoint.current.block.owner.operation
    while module.name not in ("gpu.module", "builtin.module"):
        module = module.parent
    if name not in ir.SymbolTable(module):
        signature = ir.Type.parse(f"!llvm.func<{inputs[0].type} ({', '.join(str(x.type) for x in inputs)})>")
        with ir.InsertionPoint.at_block_begin(module.regions[0].blocks[0]):
            llvm.LLVMFuncOp(name, ir.TypeAttr.get(signature))
    return llvm.call(inputs[0].type, inputs, [], [], callee=name)


def views_of(ref: Any) -> tuple[Any, list[Any]]:
    """The ref behind a view, and the view's steps: the indexer of each `.at[]`, or the name of any other transform."""
    if not isinstance(ref, TransformedRef):
        return ref, []
    base, steps = views_of(ref.ref)
    for transform in ref.transforms:
        if not isinstance(transform, UnswizzleRef | UntilingTransform):  # before 0.12, an allocation shows these
            steps.append(transform if isinstance(transform, NDIndexer) else type(transform).__name__)
    return base, steps


def force_recompilation(lowered: Any) -> None:
    """Gives each kernel a new hash. Mosaic GPU compiles a hash once in a process, and prints PTX only as it does."""

    def rename(op: Any) -> Any:
        config = op.attributes["mhlo.backend_config"] if "mhlo.backend_config" in op.attributes else ()
        if "kernel_hash" in config:
            entries = {config[number].name: config[number].attr for number in range(len(config))}
            op.attributes["mhlo.backend_config"] = ir.DictAttr.get(
                entries | {"kernel_hash": ir.StringAttr.get(token_hex(16))}
            )
        return ir.WalkResult.ADVANCE

    module = lowered.compiler_ir()
    with module.context:
        module.operation.walk(rename)
