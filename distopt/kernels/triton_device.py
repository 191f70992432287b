"""The code that Triton compiles. Each program instance updates one block of one tensor.

One formula serves all rules. Adam has both moments, Adagrad only the second, and SGD at most the first; an
absent one has the address 0. Only the pass and the dtypes are fixed at compile time, so few variants exist,
and the trial in `trial.py` runs the very ones that training will.

Every thread works out its tensor's factors. It does so in the precision of the update, since most cards are
64 times slower in fp64.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

UPDATE, MEASURE, ADAPT = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
BLOCK = tl.constexpr(2048)
WARPS = 8
# A block that is not aligned goes in tiles. Whole, it would need an address for each element, and the
# registers for those would be lost to the aligned blocks too.
TILE = tl.constexpr(256)

# The columns of a batch's table, which has a row for each tensor. The first seven are addresses.
WEIGHT, MASTER, GRAD, FIRST, SECOND, LARGEST, STEP = map(tl.constexpr, range(7))
NUMEL, FIRST_BLOCK, BLOCKS_DONE, ORIGIN = map(tl.constexpr, range(7, 11))
# The addresses of the scales of FIRST, SECOND and LARGEST follow.
SCALES, COLUMNS = tl.constexpr(11), tl.constexpr(14)
# As in compact.py.
GROUP, SMALLEST_SCALE_BITS, LEAST_SQUARE = tl.constexpr(32), tl.constexpr(0x12800000), tl.constexpr(2)


class Factors(NamedTuple):
    """What all elements of a tensor share."""

    divisor: Any
    decay: Any
    shrink: Any
    keep1: Any
    take1: Any
    keep2: Any
    take2: Any
    debias1: Any
    root_debias2: Any
    eps: Any
    before_momentum: Any
    after_momentum: Any
    nesterov: Any
    step: Any


@triton.jit
def bfloat16_bits(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest even. A cast would too, but not in Triton's interpreter."""
    bits = x.to(tl.uint32, bitcast=True)
    return tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0).to(tl.uint16)


@triton.jit
def from_bfloat16_bits(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return from_bfloat16_bits(bfloat16_bits(x)) if tl.bfloat16 == DTYPE else x.to(DTYPE).to(x.dtype)


@triton.jit
def _elements(address: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    first = address.to(tl.pointer_type(DTYPE)) + start
    if ALIGNED:
        first = tl.multiple_of(first, 16)
    return first + tl.arange(0, BLOCK if ALIGNED else TILE)


@triton.jit
def _if_present(address: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """With `&`, the interpreter would give the mask the address's dtype."""
    return tl.where(address != 0, mask, False)


@triton.jit
def _load(
    address: tl.tensor, start: tl.tensor, mask: tl.tensor, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """In fp32, or in fp64 if it is stored so."""
    mask = _if_present(address, mask)
    if tl.bfloat16 == DTYPE:
        x = from_bfloat16_bits(tl.load(_elements(address, start, tl.uint16, ALIGNED), mask, other=0))
    else:
        x = tl.load(_elements(address, start, DTYPE, ALIGNED), mask, other=0.0)
        if tl.float16 == DTYPE:
            x = x.to(tl.float32)
    return x


@triton.jit
def _store(
    address: tl.tensor,
    start: tl.tensor,
    mask: tl.tensor,
    x: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    mask = _if_present(address, mask)
    if tl.bfloat16 == DTYPE:
        tl.store(_elements(address, start, tl.uint16, ALIGNED), bfloat16_bits(x), mask)
    else:
        tl.store(_elements(address, start, DTYPE, ALIGNED), x.to(DTYPE), mask)


# In fp32, Triton's plain division and root are approximations.
@triton.jit
def _divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y if x.dtype == tl.float64 else tl.div_rn(x, y)


@triton.jit
def _root(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x) if x.dtype == tl.float64 else tl.sqrt_rn(x)


@triton.jit
def _noise(row: tl.tensor, start: tl.tensor, step: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    first = tl.load(row + ORIGIN) + start + step.to(tl.int64) * 0x9E3779B9
    x = first.to(tl.uint32) + tl.arange(0, SIZE).to(tl.uint32)
    x = (x ^ (x >> 16)) * tl.full((), 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full((), 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _scales(
    row: tl.tensor,
    COLUMN: tl.constexpr,
    address: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Where a block's scales are, and which of them exist."""
    groups = tl.arange(0, SIZE // GROUP)
    first = tl.load(row + SCALES + (COLUMN - FIRST)).to(tl.pointer_type(tl.float32)) + start // GROUP
    return first + groups, _if_present(address, groups * GROUP < count)


@triton.jit
def _load_state(
    row: tl.tensor,
    COLUMN: tl.constexpr,
    address: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """The dtype int8 stands for codes, which are signed only in FIRST."""
    SIZE: tl.constexpr = BLOCK if ALIGNED else TILE
    inside = tl.arange(0, SIZE) < count
    if tl.int8 == DTYPE:
        CODES: tl.constexpr = tl.int8 if COLUMN == FIRST else tl.uint8
        codes = tl.load(_elements(address, start, CODES, ALIGNED), _if_present(address, inside), other=0)
        y = codes.to(tl.float32) * (1 / 127 if COLUMN == FIRST else 1 / 255)
        x = y * tl.abs(y) if COLUMN == FIRST else (y * y) * (y * y)
        where, present = _scales(row, COLUMN, address, start, count, SIZE)
        x = tl.reshape(
            tl.reshape(x, (SIZE // GROUP, GROUP)) * tl.load(where, present, other=0.0)[:, None], (SIZE,)
        )
    else:
        x = _load(address, start, inside, DTYPE, ALIGNED)
    return x


@triton.jit
def _store_compact(
    row: tl.tensor,
    COLUMN: tl.constexpr,
    address: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    x: tl.tensor,
    noise: tl.tensor,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    SIZE: tl.constexpr = BLOCK if ALIGNED else TILE
    inside = tl.arange(0, SIZE) < count
    mask, bits = _if_present(address, inside), (noise & 0xFFFF) if COLUMN == FIRST else (noise >> 16)
    if tl.float32 == DTYPE:
        tl.store(_elements(address, start, DTYPE, ALIGNED), x, mask)
    elif tl.bfloat16 == DTYPE:
        raised = tl.where(x == x, (x.to(tl.uint32, bitcast=True) + bits) >> 16, 0x7FC0)
        tl.store(_elements(address, start, tl.uint16, ALIGNED), raised.to(tl.uint16), mask)
    else:
        TOP: tl.constexpr = 127.0 if COLUMN == FIRST else 255.0
        # As integers, sizes keep their order, and a NaN is above them all.
        sizes = tl.where(inside, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 0)
        sizes = tl.reshape(sizes, (SIZE // GROUP, GROUP))
        scales = tl.maximum(tl.max(sizes, 1), SMALLEST_SCALE_BITS).to(tl.float32, bitcast=True)
        roots, largest = tl.sqrt_rn(sizes.to(tl.float32, bitcast=True)), tl.sqrt_rn(scales)
        if COLUMN != FIRST:
            roots, largest = tl.sqrt_rn(roots), tl.sqrt_rn(largest)
        codes = tl.reshape(
            roots * tl.div_rn(tl.full(largest.shape, TOP, tl.float32), largest)[:, None], (SIZE,)
        )
        codes += ((bits >> 4).to(tl.float32) + 0.5) * (1 / 4096)
        whole = tl.where(codes < TOP, codes, TOP).to(tl.int32)
        least = tl.where(x > 0, LEAST_SQUARE, 0)
        whole = tl.where(x < 0, -whole, whole) if COLUMN == FIRST else tl.maximum(whole, least)
        tl.store(_elements(address, start, tl.uint8, ALIGNED), whole.to(tl.uint8), mask)
        where, present = _scales(row, COLUMN, address, start, count, SIZE)
        tl.debug_barrier()  # Several threads read each old scale, and only one writes the new.
        tl.store(where, scales, present)


@triton.jit
def _unpacked(w: tl.tensor, low: tl.tensor) -> tl.tensor:
    bits = w.to(tl.int32, bitcast=True)
    size = (bits >> 16) & 0x7FFF
    stale = (size >= 0x7F80) | ((size == 0) & (low < 0))
    return (bits + tl.where(stale, 0, low.to(tl.int32))).to(tl.float32, bitcast=True)


@triton.jit
def _block(
    row: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    f: Factors,
    PASS: tl.constexpr,
    DTYPES: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One pass over at most `count` elements. Returns the squared norms that MEASURE is after."""
    WEIGHTS: tl.constexpr = DTYPES[0]
    GRADS: tl.constexpr = DTYPES[1]
    STATE: tl.constexpr = DTYPES[2]
    MASTERS: tl.constexpr = DTYPES[3]
    COMPACT: tl.constexpr = DTYPES[4]
    weight, master, grad = tl.load(row + WEIGHT), tl.load(row + MASTER), tl.load(row + GRAD)
    first, second, largest = tl.load(row + FIRST), tl.load(row + SECOND), tl.load(row + LARGEST)
    if ALIGNED:
        # It is the same number, but now the compiler knows that it can move 16 bytes at once.
        count = count // 8 * 8
    inside = tl.arange(0, BLOCK if ALIGNED else TILE) < count

    # What a pass has no use for is not read.
    if PASS == ADAPT and not COMPACT:
        grad = tl.where((first != 0) & (second != 0), 0, grad)
    if PASS == MEASURE:
        first = tl.where(second != 0, first, 0)
    w = _load(weight, start, inside, WEIGHTS, ALIGNED)
    g = _load(grad, start, inside, GRADS, ALIGNED)
    m = _load_state(row, FIRST, first, start, count, STATE, ALIGNED)
    v = _load_state(row, SECOND, second, start, count, STATE, ALIGNED)
    most = _load_state(row, LARGEST, largest, start, count, STATE, ALIGNED)
    if tl.int16 == MASTERS:
        w = _unpacked(w, tl.load(_elements(master, start, tl.int16, ALIGNED), inside, other=0))
    elif WEIGHTS != MASTERS:
        exact = _load(master, start, inside, MASTERS, ALIGNED)
        w = tl.where(_rounded(exact, WEIGHTS) == w, exact, w)  # A weight that somebody has edited wins.

    if f.divisor != 1:
        g = _divide(g, f.divisor)
    decay = tl.where(f.decay == 0, 0.0, f.decay * w)
    if PASS == UPDATE:
        g += decay
    direction = g
    if second != 0:
        if PASS != ADAPT or COMPACT:
            m = f.keep1 * m + f.take1 * g
            v = f.keep2 * v + f.take2 * g * g
            most = tl.where(most > v, most, v)
            if not COMPACT:
                _store(first, start, inside, m, STATE, ALIGNED)
                _store(second, start, inside, v, STATE, ALIGNED)
                _store(largest, start, inside, most, STATE, ALIGNED)
        above, below = tl.where(first != 0, m, g), tl.where(largest != 0, most, v)
        if PASS == MEASURE and not COMPACT:  # ADAPT will see the state as it is stored.
            above, below = tl.where(first != 0, _rounded(m, STATE), g), _rounded(below, STATE)
        direction = _divide(above * f.debias1, _root(below) * f.root_debias2 + f.eps)
        if PASS != UPDATE:
            direction += decay
    elif PASS != MEASURE:
        if PASS == ADAPT:
            direction = f.before_momentum * (g + decay)
        if first != 0:
            m = f.keep1 * m + f.take1 * direction
            if not COMPACT:
                _store(first, start, inside, m, STATE, ALIGNED)
            direction = tl.where(f.nesterov, direction + f.keep1 * m, m)

    of_weights, of_direction = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
    if PASS == MEASURE:
        wide_w, wide_direction = w.to(tl.float64), tl.where(inside, direction, 0.0).to(tl.float64)
        of_weights, of_direction = tl.sum(wide_w * wide_w), tl.sum(wide_direction * wide_direction)
    else:
        w = w * f.shrink - f.after_momentum * direction
        if tl.int16 == MASTERS:
            bits = w.to(tl.uint32, bitcast=True)
            high = tl.where(w == w, (bits + 0x8000) >> 16, 0x7FC0)
            tl.store(_elements(weight, start, tl.uint16, ALIGNED), high.to(tl.uint16), inside)
            tl.store(_elements(master, start, tl.uint16, ALIGNED), bits.to(tl.uint16), inside)
        else:
            _store(weight, start, inside, w, WEIGHTS, ALIGNED)
            if WEIGHTS != MASTERS:
                _store(master, start, inside, w, MASTERS, ALIGNED)
        if COMPACT:
            noise = _noise(row, start, f.step, BLOCK if ALIGNED else TILE)
            if first != 0:
                _store_compact(row, FIRST, first, start, count, m, noise, STATE, ALIGNED)
            if second != 0:
                _store_compact(row, SECOND, second, start, count, v, noise, STATE, ALIGNED)
            if largest != 0:
                _store_compact(row, LARGEST, largest, start, count, most, noise, STATE, ALIGNED)
    return of_weights, of_direction


@triton.jit
def _tensor_of(table: tl.tensor, tensors: tl.tensor, block: tl.tensor) -> tl.tensor:
    low, high = tensors * 0, tensors
    while high - low > 1:
        middle = (low + high) // 2
        before = tl.load(table + middle * COLUMNS + FIRST_BLOCK) <= block
        low, high = tl.where(before, middle, low), tl.where(before, high, middle)
    return low


@triton.jit
def _is_aligned(row: tl.tensor, count: tl.tensor) -> tl.tensor:
    addresses = tl.load(row + WEIGHT)
    for column in tl.static_range(MASTER, STEP):
        addresses |= tl.load(row + column)
    return (addresses % 16 == 0) & (count % 8 == 0)


@triton.jit
def _add_up(
    row: tl.tensor, partial_sums: tl.tensor, result: tl.tensor, of_weights: tl.tensor, of_direction: tl.tensor
) -> None:
    """A tensor's last block to finish adds up all blocks' sums in one order, so timing changes no bit."""
    own = partial_sums + 2 * tl.program_id(0)
    tl.store(own, of_weights)
    tl.store(own + 1, of_direction)
    tl.debug_barrier()
    block, stop = tl.load(row + FIRST_BLOCK), tl.load(row + COLUMNS + FIRST_BLOCK)
    if tl.atomic_add(row + BLOCKS_DONE, 1, sem="acq_rel") == stop - block - 1:
        sums = tl.zeros((BLOCK // 2, 2), tl.float64)
        while block < stop:
            blocks = block + tl.arange(0, BLOCK // 2)[:, None]
            where = partial_sums + 2 * blocks + tl.arange(0, 2)[None, :]
            sums += tl.load(where, blocks < stop, other=0.0, volatile=True)
            block += BLOCK // 2
        tl.store(result + tl.arange(0, 2), tl.sum(sums, 0))
        tl.store(row + BLOCKS_DONE, 0)


@triton.jit
def _norm(square: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    """The square of a norm that fits into fp32 need not."""
    if tl.float64 == MATH:
        norm = tl.sqrt(square)
    else:
        large, small = square > _wide(2.0**100), square < _wide(2.0**-100)
        square *= tl.where(large, _wide(2.0**-128), tl.where(small, _wide(2.0**128), _wide(1.0)))
        norm = tl.sqrt_rn(square.to(MATH)) * tl.where(large, 2.0**64, tl.where(small, 2.0**-64, 1.0)).to(MATH)
    return norm


@triton.jit
def _debias(exponent: tl.tensor) -> tl.tensor:
    """1 / (1 - exp). Near 0 the difference would lose its digits, so there it comes from the series."""
    series = _number(1.0, exponent.dtype)
    for order in tl.static_range(13 if exponent.dtype == tl.float64 else 7, 1, -1):
        series = 1 + exponent * series * _number(1 / order, exponent.dtype)
    difference = tl.where(exponent > -0.25, -exponent * series, 1 - tl.exp(exponent))
    return _divide(_number(1.0, exponent.dtype), difference)


@triton.jit
def _trust_ratio(
    squares: tl.tensor,
    is_lars: tl.tensor,
    lr: tl.tensor,
    coeff: tl.tensor,
    decay: tl.tensor,
    eps: tl.tensor,
    clips: tl.tensor,
) -> tl.tensor:
    w_norm, other_norm = _norm(tl.load(squares), lr.dtype), _norm(tl.load(squares + 1), lr.dtype)
    ratio = _divide(coeff * w_norm, tl.where(is_lars, other_norm + decay * w_norm, other_norm) + eps)
    ratio = tl.where((w_norm == 0) | (other_norm == 0), 1.0, ratio)
    if clips != 0:
        ratio = tl.where(is_lars, tl.where(lr == 0, 1.0, _divide(ratio, lr)), ratio)
        ratio = tl.where(ratio > 1, 1.0, ratio)
    return ratio


@triton.jit
def _wide(number: tl.tensor) -> tl.tensor:
    """The interpreter passes a Python float, which any other conversion would round to fp32."""
    return tl.full((), number, tl.float64)


@triton.jit
def _number(number: tl.tensor, MATH: tl.constexpr) -> tl.tensor:
    return _wide(number).to(MATH)


@triton.jit
def _read(address: tl.tensor, DTYPE: tl.constexpr, otherwise: tl.tensor) -> tl.tensor:
    value = tl.load(address.to(tl.int64).to(tl.pointer_type(DTYPE)), address != 0, other=0.0)
    return tl.where(address != 0, value, _number(otherwise, DTYPE))


_WHOLE_NUMBERS = ["tensors", "lr_at", "scale_at", "skip_at", "nesterov", "adapts", "clips", "lr_in_momentum"]


@triton.jit(do_not_specialize=_WHOLE_NUMBERS, do_not_specialize_on_alignment=["squares"])
def run(
    table: tl.tensor,
    squares: tl.tensor,
    partial_sums: tl.tensor,
    tensors: tl.int32,
    # The addresses of 0-dim tensors, or 0.
    lr_at: tl.int64,
    scale_at: tl.int64,
    skip_at: tl.int64,
    # The options, as `_numbers` in triton.py translates them.
    lr: tl.float64,
    lr_decay: tl.float64,
    warmup_multiplier: tl.float64,
    warmup_steps: tl.float64,
    sign: tl.float64,
    decay: tl.float64,
    decoupled_decay: tl.float64,
    keep1: tl.float64,
    take1: tl.float64,
    first_take1: tl.float64,
    keep2: tl.float64,
    take2: tl.float64,
    log_beta1: tl.float64,
    log_beta2: tl.float64,
    eps: tl.float64,
    coeff: tl.float64,
    trust_eps: tl.float64,
    nesterov: tl.int32,
    adapts: tl.int32,
    clips: tl.int32,
    lr_in_momentum: tl.int32,
    PASS: tl.constexpr,
    WEIGHTS: tl.constexpr,
    GRADS: tl.constexpr,
    STATE: tl.constexpr,
    MASTERS: tl.constexpr,
    COMPACT: tl.constexpr,
) -> None:
    """MEASURE writes `squares`, and ADAPT reads them. Without masters, MASTERS equals WEIGHTS."""
    if _read(skip_at, tl.float32, 0.0) != 0:
        return
    tensor = _tensor_of(table, tensors, tl.program_id(0))
    row = table + tensor * COLUMNS
    start = (tl.program_id(0) - tl.load(row + FIRST_BLOCK)) * BLOCK
    count = tl.minimum(tl.load(row + NUMEL) - start, BLOCK).to(tl.int32)

    MATH: tl.constexpr = tl.float64 if tl.float64 == STATE else tl.float32
    t = _read(tl.load(row + STEP), tl.float32, 0.0).to(MATH)
    rate = _read(lr_at, tl.float64, lr).to(MATH)
    rate = tl.where(t <= _number(warmup_steps, MATH), rate * _number(warmup_multiplier, MATH), rate)
    rate = _divide(rate, 1 + (t - 1) * _number(lr_decay, MATH))
    before_momentum, after_momentum = _number(1.0, MATH), rate
    if PASS == ADAPT:
        is_lars = tl.load(row + SECOND) == 0
        ratio = _trust_ratio(
            squares + 2 * tensor,
            is_lars,
            rate,
            _number(coeff, MATH),
            _number(decay, MATH),
            _number(trust_eps, MATH),
            clips,
        )
        ratio = tl.where(adapts != 0, ratio, 1.0)
        before_momentum = tl.where(lr_in_momentum != 0, rate * ratio, ratio)
        after_momentum = tl.where(is_lars, tl.where(lr_in_momentum != 0, 1.0, rate), rate * ratio)

    f = Factors(
        _read(scale_at, tl.float32, 1.0).to(MATH) * _number(sign, MATH),
        _number(decay, MATH),
        1 - rate * _number(decoupled_decay, MATH),
        _number(keep1, MATH),
        tl.where(t == 1, _wide(first_take1), _wide(take1)).to(MATH),
        _number(keep2, MATH),
        _number(take2, MATH),
        _debias(t * _number(log_beta1, MATH)),
        _root(_debias(t * _number(log_beta2, MATH))),
        _number(eps, MATH),
        before_momentum,
        after_momentum,
        nesterov != 0,
        t,
    )
    if _is_aligned(row, count):
        of_weights, of_direction = _block(
            row, start, count, f, PASS, (WEIGHTS, GRADS, STATE, MASTERS, COMPACT), True
        )
    else:
        of_weights, of_direction = tl.zeros((), tl.float64), tl.zeros((), tl.float64)
        while count > 0:
            sums = _block(row, start, count, f, PASS, (WEIGHTS, GRADS, STATE, MASTERS, COMPACT), False)
            of_weights, of_direction = of_weights + sums[0], of_direction + sums[1]
            start, count = start + TILE, count - TILE
    if PASS == MEASURE:
        _add_up(row, partial_sums, squares + 2 * tensor, of_weights, of_direction)
