"""What is known about each type of op. An op that is not listed is never copied."""

from __future__ import annotations

import re
from enum import Enum


class Kind(Enum):
    """How an op's outputs follow from its inputs."""

    ALIAS = "shares its input's buffer"
    ELEMENTWISE = "pure, element by element, and may overwrite an input"
    LIGHT = "pure, and bound by memory traffic"
    HEAVY = "pure, and bound by arithmetic"
    STEP = "pure, element by element, but a rounding error in a float input can flip the result"
    CHOICE = "picks among its inputs, so a rounding error can change which"
    SHAPE = "reads only its input's shape"
    NOISE = "random, from a seed that is an input"
    DRAW = "random, from state of its own"
    CONSTANT = "a constant"
    FEED = "given by the caller"
    VARIABLE = "a variable"
    READ = "a variable's value, safe from later updates"
    LOOKUP = "reads a variable through its handle"
    SCRATCH = "stateful, but its state lasts one step"
    LOOP = "a loop"
    UNKNOWN = "anything else"

    __hash__ = object.__hash__  # An Enum hashes its name in Python, and the planner looks kinds up all the time.


_TYPES = {
    Kind.ALIAS: """Identity IdentityN StopGradient PreventGradient Snapshot EnsureShape Reshape ExpandDims Squeeze
        Bitcast Switch Merge RefSwitch XlaSharding""",
    Kind.ELEMENTWISE: """Abs Acos Acosh Add AddN AddV2 AccumulateNV2 Angle Asin Asinh Atan Atan2 Atanh BesselI0
        BesselI0e BesselI1 BesselI1e BesselJ0 BesselJ1 BesselK0 BesselK0e BesselK1 BesselK1e BesselY0 BesselY1 Betainc
        BiasAdd BiasAddV1 BitwiseAnd BitwiseOr BitwiseXor Cast ClipByValue Complex ComplexAbs Conj Cos Cosh Dawsn
        Digamma Div DivNoNan Elu EluGrad Erf Erfc Erfinv Exp Expint Expm1 FresnelCos FresnelSin Igamma Igammac Imag Inv
        InvGrad Invert LeakyRelu LeakyReluGrad LeftShift Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
        Minimum Mul MulNoNan Ndtri Neg Polygamma Pow Real RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad
        ReluGrad RightShift Rsqrt RsqrtGrad Select SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sin Sinh Softplus
        SoftplusGrad Softsign SoftsignGrad Spence Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad Xdivy
        Xlog1py Xlogy Zeta ZerosLike OnesLike""",
    Kind.LIGHT: """All Any AvgPool AvgPool3D AvgPool3DGrad AvgPoolGrad BatchToSpace BatchToSpaceND BiasAddGrad
        BroadcastArgs BroadcastGradientArgs BroadcastTo Concat ConcatOffset ConcatV2 ConjugateTranspose Cross Cumprod
        Cumsum CumulativeLogsumexp DepthToSpace Diag DiagPart DynamicPartition DynamicStitch EuclideanNorm
        ExtractImagePatches ExtractVolumePatches Fill FusedBatchNorm FusedBatchNormGrad FusedBatchNormGradV2
        FusedBatchNormGradV3 FusedBatchNormV2 FusedBatchNormV3 Gather GatherNd GatherV2 InvertPermutation L2Loss
        LinSpace ListDiff LogSoftmax LRN LRNGrad MatrixBandPart MatrixDiag MatrixDiagPart MatrixDiagPartV2
        MatrixDiagPartV3 MatrixDiagV2 MatrixDiagV3 MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3 Max MaxPool MaxPool3D
        MaxPool3DGrad MaxPoolGrad MaxPoolGradV2 MaxPoolV2 Mean Min MirrorPad MirrorPadGrad OneHot Pack Pad PadV2 Prod
        Range ResizeBicubic ResizeBilinear ResizeBilinearGrad ResizeNearestNeighbor ResizeNearestNeighborGrad Reverse
        ReverseSequence ReverseV2 Roll ScatterNd SegmentMax SegmentMean SegmentMin SegmentProd SegmentSum Slice Softmax
        SoftmaxCrossEntropyWithLogits SpaceToBatch SpaceToBatchND SpaceToDepth SparseSegmentMean SparseSegmentSqrtN
        SparseSegmentSum SparseSoftmaxCrossEntropyWithLogits Split SplitV StridedSlice StridedSliceGrad Sum
        TensorScatterAdd TensorScatterSub Tile Transpose Unpack UnsortedSegmentMax UnsortedSegmentMin
        UnsortedSegmentProd UnsortedSegmentSum StatelessRandomGetKeyCounter
        CropAndResize CropAndResizeGradBoxes CropAndResizeGradImage FakeQuantWithMinMaxArgsGradient
        FakeQuantWithMinMaxVarsGradient FakeQuantWithMinMaxVarsPerChannelGradient RaggedGather RaggedTensorToTensor
        SparseSegmentMeanWithNumSegments SparseSegmentSqrtNWithNumSegments SparseSegmentSumWithNumSegments
        TensorScatterUpdate
        Zeros PackBits UnpackBits Measure ShapeOf StandIn""",
    Kind.HEAVY: """BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv2D Conv2DBackpropFilter Conv2DBackpropInput Conv3D
        Conv3DBackpropFilterV2 Conv3DBackpropInputV2 DepthwiseConv2dNative DepthwiseConv2dNativeBackpropFilter
        DepthwiseConv2dNativeBackpropInput Einsum FFT FFT2D IFFT IFFT2D IRFFT IRFFT2D MatMul RFFT RFFT2D
        SparseTensorDenseMatMul Conv XlaEinsum BlockLSTM BlockLSTMGrad BlockLSTMGradV2 BlockLSTMV2 GRUBlockCell
        GRUBlockCellGrad LSTMBlockCell LSTMBlockCellGrad Pieces""",
    Kind.STEP: """Ceil Equal Floor FloorDiv FloorMod Greater GreaterEqual IsFinite IsInf IsNan Less LessEqual Mod
        NotEqual Rint Round Sign TruncateDiv FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars
        FakeQuantWithMinMaxVarsPerChannel""",
    Kind.CHOICE: """ApproxTopK ArgMax ArgMin Bucketize InTopKV2 LowerBound MaxPoolWithArgmax NthElement
        StatelessMultinomial TopK TopKV2 Unique UniqueV2 UpperBound Where""",
    Kind.SHAPE: "Rank Shape ShapeN Size",
    Kind.NOISE: """StatelessRandomNormal StatelessRandomNormalV2 StatelessRandomUniform StatelessRandomUniformFullInt
        StatelessRandomUniformFullIntV2 StatelessRandomUniformInt StatelessRandomUniformIntV2 StatelessRandomUniformV2
        StatelessTruncatedNormal StatelessTruncatedNormalV2""",
    Kind.DRAW: """Multinomial ParameterizedTruncatedNormal RandomGamma RandomPoisson RandomPoissonV2 RandomShuffle
        RandomStandardNormal RandomUniform RandomUniformInt TruncatedNormal""",
    Kind.CONSTANT: "Const HostConst",
    Kind.FEED: "Placeholder PlaceholderV2 PlaceholderWithDefault",
    Kind.VARIABLE: "VarHandleOp Variable VariableV2",
    Kind.READ: "IsVariableInitialized ReadVariableOp VarIsInitializedOp VariableShape",
    Kind.LOOKUP: "ResourceGather ResourceGatherNd",
    Kind.SCRATCH: """StackPopV2 StackPushV2 StackV2 TensorArrayConcatV3 TensorArrayGatherV3 TensorArrayGradV3
        TensorArrayReadV3 TensorArrayScatterV3 TensorArraySizeV3 TensorArraySplitV3 TensorArrayV3 TensorArrayWriteV3""",
    Kind.LOOP: "Loop StatelessWhile While",
}
KINDS = {type_: kind for kind, types in _TYPES.items() for type_ in types.split()}

PURE = frozenset({Kind.ALIAS, Kind.ELEMENTWISE, Kind.LIGHT, Kind.HEAVY, Kind.STEP, Kind.SHAPE, Kind.NOISE})
# A lookup is copied only where the variable's updates can be made to wait for the copy.
COPYABLE = PURE | {Kind.LOOKUP}

SWITCHES = frozenset({"Switch", "RefSwitch"})
ENTERS = frozenset({"Enter", "RefEnter"})
EXITS = frozenset({"Exit", "RefExit"})
NEXT_ITERATIONS = frozenset({"NextIteration", "RefNextIteration"})
# These hand a variable on without touching it.
PASSES_ON = SWITCHES | ENTERS | EXITS | NEXT_ITERATIONS | {"Identity", "IdentityN", "RefIdentity", "Merge", "RefMerge"}

CALLS = frozenset({"PartitionedCall", "StatefulPartitionedCall"})
WHILES = frozenset({"While", "StatelessWhile"})
INLINED = CALLS | {"If", "StatelessIf", "Case", "StatelessCase"}  # the reader shows these as the ops of their bodies
CALLERS = INLINED | WHILES

SUMS = frozenset({"AddN", "AccumulateNV2"})
# The types that start so change the whole of a resource variable, or work on some of its rows.
DENSE_UPDATES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp", "ResourceApply")
SPARSE_ACCESSES = ("ResourceGather", "ResourceScatter", "ResourceSparseApply")
# The gradient looks for the output among the input's values, so both must come from one computation.
COMPARES = frozenset(
    """Max Min MaxPool MaxPoolV2 MaxPool3D SegmentMax SegmentMin UnsortedSegmentMax UnsortedSegmentMin""".split()  # noqa: SIM905
)
# Where an index comes twice, a GPU keeps whichever write happens to be the last.
UNORDERED = frozenset({"TensorScatterUpdate"})
# In a gradient, these spread a forward value out without rounding it.
SPREADS = frozenset({"BroadcastTo", "GatherV2", "Tile"})
# Recurrent ops. Each row of the first float input meets the weight matrices at these positions among the float inputs.
RECURRENT: dict[str, tuple[int, ...]] = {
    type_: (2, 3) if "GRU" in type_ else (3,) for type_ in KINDS if "Block" in type_
}
# The kernel hands its input on when the output has as many elements.
ALIAS_IF_SAME_SIZE = frozenset({"BroadcastTo", "Mean", "Pad", "Slice", "StridedSlice", "Sum", "Tile"})
# Along the first axis, these hand on a part of their input's buffer.
SLICES = frozenset({"Slice", "Split", "SplitV", "StridedSlice", "Unpack"})
# Not element by element, but the kernel overwrites its first input when it can.
OVERWRITES = frozenset({"LogSoftmax", "Softmax"})

# The size of a result depends on the values of the inputs.
SIZED_BY_DATA = frozenset(
    {"DynamicPartition", "ListDiff", "Unique", "UniqueV2", "UniqueWithCounts", "UniqueWithCountsV2", "Where"}
)
LONGEST_OPERAND = 64  # the most elements of a shape or a list of axes, whose values the planner follows

# These can be given small inputs from which they make any result, as edit/pieces/stand_ins.py does for a target.
STAND_INS = frozenset(
    """BatchMatMul BatchMatMulV2 BatchMatMulV3 BiasAddGrad Conv2DBackpropFilter Einsum MatMul
    Max Mean Min Prod Sum""".split()  # noqa: SIM905
)

# A wrapped function copies the ops whose types start so. The planner does not, as it cannot tell their sizes.
PURE_BUT_UNSIZED = ("TensorList", "EmptyTensorList", "Optional", "CudnnRNN")
# These are marked as stateful, but a wrapped function that is called a second time may run them again.
REPEATABLE = re.compile(
    "|".join(
        [
            # On variables, whose values the second call is given back.
            r"\w*VariableOp|VarHandleOp|VarIsInitializedOp|VariableShape|VariableV2|DisableCopyOnRead",
            r"Resource(Gather|Scatter|StridedSlice|Apply|SparseApply)\w*",
            r"Rng(ReadAnd)?Skip|Stateful(Uniform|StandardNormal|TruncatedNormal|RandomBinomial)\w*",
            # Reads, copies and checks.
            r"LookupTable(Find|Size)(V2)?|DeepCopy|Assert|CheckNumerics(V2)?",
            # State that lives for one call.
            r"TensorArray\w*|Stack(Push|Pop|Close)?V2|(Destroy)?TemporaryVariable",
            # Every replica repeats these, in the same order.
            r"Collective\w*|NcclAllReduce",
            # Judged by their bodies.
            r"If|Case|While|StatefulPartitionedCall",
        ]
    )
)
_RANDOM = re.compile(r"Random\w*|\w*TruncatedNormal|Multinomial|\w*CandidateSampler")


def add_row(type_: str, kind: Kind, weights: tuple[int, ...] = ()) -> None:
    """Class an op that a host brings along. ``weights`` is its entry in ``RECURRENT``, if it has one."""
    KINDS[type_] = kind
    if weights:
        RECURRENT[type_] = weights


def kind_of(type_: str) -> Kind:
    """Return the kind of an op type."""
    return KINDS.get(type_, Kind.UNKNOWN)


def is_draw(op_type: str) -> bool:
    """Return whether ops of this type make random numbers, from a seed or not."""
    return _RANDOM.fullmatch(op_type.removeprefix("Stateless").removesuffix("V2")) is not None
