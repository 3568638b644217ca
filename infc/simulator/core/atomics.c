/* atom and red. The operands are the old value, the address, and two arguments, each as two words.
   p[0] is the size, p[1] the offset, p[2] the function, and p[3] its float format or whether it is signed.
   p[4] is whether the kernel looks at the old value. */

/* As `ATOMICS` in instructions/memory.py. */
enum { A_ADD, A_MIN, A_MAX, A_AND, A_OR, A_XOR, A_INC, A_DEC, A_EXCH, A_CAS, A_FLOAT_ADD, A_FLOAT_MIN, A_FLOAT_MAX };

INLINE u32 flushed(u32 bits) { return bits & 0x7f800000 ? bits : bits & 0x80000000; }

static u64 combine_floats(const Op *op, u64 old, u64 given, bool is_global) {
    const int size = op->p[0], function = op->p[2], format = op->p[3];
    if (size == 8) return bits_of_64(f64(old) + f64(given));
    if (format == F32 && function != A_FLOAT_ADD) return extreme(old, given, function == A_FLOAT_MAX, op->p[4]);
    /* Only global memory's adder flushes subnormal numbers. */
    if (format == F32 && is_global) return flushed(result(f32(flushed(old)) + f32(flushed(given))));
    if (format == F32) return result(f32(old) + f32(given));
    u64 new = 0;
    for (int shift = 0; shift < 8 * size; shift += 16) {
        double a = decode(old >> shift, format), b = decode(given >> shift, format);
        double value = function == A_FLOAT_ADD ? a + b : extreme_64(a, b, function == A_FLOAT_MAX);
        new |= encode(value, format, NEAREST, false) << shift;
    }
    return new;
}

static u64 combine(const Op *op, u64 old, u64 given, u64 other, bool is_global) {
    int size = op->p[0], spare = 64 - 8 * size;
    bool below = op->p[3] ? (s64)(old << spare) < (s64)(given << spare) : old < given;
    switch (op->p[2]) {
    case A_ADD: return (old + given) & low_bits_64(8 * size);
    case A_MIN: return below ? old : given;
    case A_MAX: return below ? given : old;
    case A_AND: return old & given;
    case A_OR: return old | given;
    case A_XOR: return old ^ given;
    case A_INC: return old >= given ? 0 : old + 1;
    case A_DEC: return old == 0 || old > given ? given : old - 1;
    case A_EXCH: return given;
    case A_CAS: return old == given ? other : old;
    default: return combine_floats(op, old, given, is_global);
    }
}

#define UPDATE(type)                                                                                                 \
    {                                                                                                                \
        type found = __atomic_load_n((type *)place, __ATOMIC_SEQ_CST);                                               \
        do new = combine(op, found, R64(4), R64(6), true);                                                           \
        while (!__atomic_compare_exchange_n((type *)place, &found, new, false, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)); \
        old = found;                                                                                                 \
    }

OP(atomic_global) {
    const Allocation *last = &NO_ALLOCATION;
    int size = op->p[0];
    u64 seen = 0;
    bool changed = false;
    ACTIVE_LANES {
        u64 at = R64(2) + op->p[1], old, new;
        require_aligned(w, at, size);
        void *place = global_bytes(w, &last, at, size, WRITE);
        if (size == 8) UPDATE(u64) else if (size == 4) UPDATE(u32) else UPDATE(u16)
        Cell *cell = new != old ? global_cell(w->block, at) : NULL;
        if (cell) track_write(w, cell, at, size, (u8 *)&old, (u8 *)&new, true);
        R(0)[l] = old, R(1)[l] = old >> 32;
        changed |= new != old, seen = seen * 31 + at + old;
    }
    w->block->loaded += size * __builtin_popcount(lanes), w->block->stored += size * __builtin_popcount(lanes);
    if (changed) w->block->has_stored = true;
    else if (op->p[4]) poll(w, seen);
}

OP(atomic_shared) {
    int size = op->p[0];
    ACTIVE_LANES {
        u32 at = R(2)[l] + op->p[1];
        Cell *cell = shared_cell(w, at, size);
        if (op->p[2] != A_EXCH && bytes_of(at, size) & ~cell->defined)
            fail(w, "LAUNCH_FAILED", "an atomic operation uses unwritten shared memory at %#x", at);
        u64 old = 0;
        memcpy(&old, w->block->shared + at, size);
        u64 new = combine(op, old, R64(4), R64(6), false);
        write_shared(w, at, size, (u8 *)&new, true);
        R(0)[l] = old, R(1)[l] = old >> 32;
        w->yielded |= new == old;
    }
}
