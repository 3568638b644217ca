/* Shared memory, and the asynchronous instructions that use it.

   Those take effect at once, and their bytes are marked until the wait. Any use that could tell the difference is a
   fault. Unwritten bytes have one value here and another in the block's twin of this memory: see registers.c. */

enum { POISON = 0xff, TWIN_POISON = 0x7b };

INLINE Cell *shared_cell(Warp *w, u32 at, int size) {
    Block *b = w->block;
    require_aligned(w, at, size);
    if (RARELY((u64)(u32)(at - SHARED_START) + size > (u64)b->launch->shared_bytes))
        fail(w, "ILLEGAL_ADDRESS", "%d bytes at offset %d are outside the %d bytes of shared memory", size,
             (s32)(at - SHARED_START), (int)b->launch->shared_bytes);
    Cell *cell = b->cells + at / 16;
    if (cell->tick < b->synced) {
        if (cell->tick < b->started) {
            *cell = (Cell){0};
            memset(b->shared + (at & -16), POISON, 16), memset(b->twin + (at & -16), TWIN_POISON, 16);
        }
        cell->tick = b->synced, cell->readers = cell->writers = 0;
    }
    return cell;
}

INLINE const u8 *read_shared(Warp *w, u32 at, int size) {
    Block *b = w->block;
    Cell *cell = shared_cell(w, at, size);
    if (RARELY(w->in_twin)) {
        for (u32 i = at; i < at + size; i++)
            if (cell->defined >> i % 16 & 1) b->twin[i] = b->shared[i];
        return b->twin + at;
    }
    if (RARELY(bytes_of(at, size) & (cell->copying | ~cell->defined))) {
        if (bytes_of(at, size) & cell->copying)
            fail(w, "LAUNCH_FAILED", "this reads shared memory at %#x before the wait for its asynchronous copy", at);
        w->saw_undefined = true;
    }
    track_read(w, cell, at, size);
    return b->shared + at;
}

INLINE Cell *write_shared(Warp *w, u32 at, int size, const u8 *new, bool atomic) {
    Block *b = w->block;
    Cell *cell = shared_cell(w, at, size);
    if (RARELY(w->in_twin)) {
        cell->defined &= ~changed_bytes(at, size, b->shared + at, new);
        memcpy(b->twin + at, new, size);
        return cell;
    }
    if (RARELY(cell->wgmmas || cell->copying & bytes_of(at, size))) {
        u16 changed = changed_bytes(at, size, b->shared + at, new);
        if (changed && cell->wgmmas)
            fail(w, "LAUNCH_FAILED", "this changes shared memory at %#x while a wgmma reads it", at);
        if (changed & cell->copying)
            fail(w, "LAUNCH_FAILED", "this writes shared memory at %#x before the wait for its asynchronous copy", at);
    }
    track_write(w, cell, at, size, b->shared + at, new, atomic);
    memcpy(b->shared + at, new, size);
    cell->defined |= bytes_of(at, size), cell->unfenced = b->fences;
    return cell;
}

INLINE void load_shared(Warp *w, const Op *op, const s32 *o, u32 lanes, int size, int count) {
    ACTIVE_LANES scatter(w, o, l, read_shared(w, R(count)[l] + op->p[1], size * count), size, count);
}

INLINE void store_shared(Warp *w, const Op *op, const s32 *o, u32 lanes, int size, int count) {
    ACTIVE_LANES {
        u8 new[16];
        gather(new, w, o + 1, l, size, count);
        write_shared(w, R(0)[l] + op->p[1], size * count, new, false);
    }
}

OP(load_shared) { BY_SHAPE(load_shared, op->outputs); }
OP(store_shared) { BY_SHAPE(store_shared, op->inputs - 1); }

/* A register is an 8 by 8 matrix of 16-bit numbers, row after row. */
INLINE void transpose(u32 *out, const u32 *in) {
    u16 rows[8][8], columns[8][8];
    memcpy(rows, in, sizeof rows);
    for (int i = 0; i < 8; i++)
        for (int j = 0; j < 8; j++) columns[i][j] = rows[j][i];
    memcpy(out, columns, sizeof columns);
}

OP(movmatrix) { transpose(R(0), R(1)); }

/* Two registers are 16 rows of 16 bytes. Each lane gets four rows of one column, and of the column 8 further on. */
static void transpose_loaded_bytes(u32 *first, u32 *second) {
    u8 rows[16][16], columns[16][16];
    memcpy(rows, first, sizeof(Register)), memcpy(rows + 8, second, sizeof(Register));
    for (int i = 0; i < 256; i++) columns[i / 16][i % 16] = rows[i % 16][i / 16];
    memcpy(first, columns, sizeof(Register)), memcpy(second, columns + 8, sizeof(Register));
}

/* Makes 8 rows of 16 bytes. Each lane gives two rows of one column, and of the column 8 further on. */
static void transpose_stored_bytes(u32 *out, const u32 *in) {
    for (int l = 0; l < 32; l++)
        for (int i = 0; i < 4; i++) ((u8 *)out)[(l % 4 * 2 + i % 2) * 16 + l / 4 + i / 2 * 8] = in[l] >> 8 * i;
}

/* For these two, p[0] is whether they transpose, and p[2] whether the numbers are bytes. */
OP(ldmatrix) {
    for (int i = 0; i < op->outputs; i++) {
        for (int row = 0; row < 8; row++)
            memcpy(R(i) + 4 * row, read_shared(w, R(op->outputs)[8 * i + row] + op->p[1], 16), 16);
        if (op->p[2] && i % 2) transpose_loaded_bytes(R(i - 1), R(i));
        if (op->p[0] && !op->p[2]) transpose(R(i), R(i));
    }
}

OP(stmatrix) {
    for (int i = 0; i < op->inputs - 1; i++) {
        Register matrix;
        if (op->p[2]) transpose_stored_bytes(matrix, R(1 + i));
        else if (op->p[0]) transpose(matrix, R(1 + i));
        else memcpy(matrix, R(1 + i), sizeof matrix);
        for (int row = 0; row < 8; row++)
            write_shared(w, R(0)[8 * i + row] + op->p[1], 16, (u8 *)(matrix + 4 * row), false);
    }
}

/* Asynchronous copies. */

static void make_room(Warp *w, Queue *queue, u32 count) {
    if (queue->end + count <= queue->capacity) return;
    if (queue->first) memmove(queue->items, queue->items + queue->first, (queue->end - queue->first) * sizeof(Pending));
    queue->end -= queue->first, queue->first = 0;
    if (2 * (queue->end + count) <= queue->capacity) return;
    if (queue->end > 1 << 20) fail(w, "LAUNCH_TIMEOUT", "a warp starts asynchronous work without end, and never waits");
    Pending *items = realloc(queue->items, 4 * (queue->end + count) * sizeof(Pending));
    if (!items) fail(w, "OUT_OF_MEMORY", "the simulator has no room for a warp's asynchronous work");
    queue->items = items, queue->capacity = 4 * (queue->end + count);
}

/* The oldest item that is not in the newest `left` groups, or NULL. */
INLINE const Pending *finish_next(Queue *queue, u32 left) {
    bool is_due = queue->first < queue->end && queue->items[queue->first].group + left < queue->committed;
    return is_due ? &queue->items[queue->first++] : NULL;
}

INLINE void copy_async(Warp *w, const Op *op, const s32 *o, u32 lanes, int size) {
    const Allocation *last = &NO_ALLOCATION;
    Queue *queue = &w->copies;
    make_room(w, queue, 32);
    ACTIVE_LANES {
        u32 to = R(0)[l] + op->p[1], real = R(3)[l];
        u64 from = R64(1) + op->p[2];
        u8 new[16] = {0};
        if (real > size) fail(w, "ILLEGAL_INSTRUCTION", "a copy of %d bytes cannot read %u", size, real);
        if (real) {
            require_aligned(w, from, size);
            const u8 *source = global_bytes(w, &last, from, real, READ);
            if (real == size) memcpy(new, source, size);
            else memcpy(new, source, real);
            watch_global_read(w, last, from, real);
        }
        write_shared(w, to, size, new, false)->copying |= bytes_of(to, size);
        queue->items[queue->end++] = (Pending){to, size, queue->committed, op->line};
        w->block->loaded += real;
    }
}

/* Takes the two addresses, whose offsets are p[1] and p[2], and how many of the p[0] bytes are not zeros. */
OP(copy_async) {
    if (op->p[0] == 16) copy_async(w, op, o, lanes, 16);
    else if (op->p[0] == 8) copy_async(w, op, o, lanes, 8);
    else copy_async(w, op, o, lanes, 4);
}

OP(commit_copies) { w->copies.committed++; }

/* The bytes count as written now, so another warp needs a barrier after this wait. */
OP(wait_for_copies) {
    for (const Pending *copy; (copy = finish_next(&w->copies, op->p[0]));) {
        Cell *cell = shared_cell(w, copy->at, copy->size);
        cell->copying &= ~bytes_of(copy->at, copy->size), cell->unfenced = w->block->fences;
        note(w, cell, bytes_of(copy->at, copy->size), WRITE, copy->line, false);
    }
}

/* The operands of wgmma. */

OP(proxy_fence) { w->block->fences += 1 + (w->block->fences == UINT16_MAX); }

/* The address of 16 bytes. They are the first or second half of a row's depth, or if transposed, 8 rows at one depth. */
INLINE u32 operand_address(u64 descriptor, u32 row, u32 depth, bool transposed) {
    u32 mode = descriptor >> 62, width = mode ? 256 >> mode : 16, at = (descriptor & 0x3fff) << 4;
    u32 leading = (descriptor >> 16 & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
    if (!transposed) at += row / 8 * stride + row % 8 * width + depth * (mode ? 16 : leading);
    else
        at += (2 * row & (width - 1)) + depth % 8 * width +
              (2 * row >> __builtin_ctz(width)) * (mode ? leading : stride) + depth / 8 * (mode ? stride : leading);
    return at ^ (at >> 7 & (width / 16 - 1)) << 4;
}

/* Reads a matrix descriptor's operand into the registers that mma would take. p[0] is whether it is transposed, and
   p[1] whether it is the left operand, of which a warp has 16 rows. */
OP(wgmma_operand) {
    const u32 *low = R(op->outputs), *high = R(op->outputs + 1);
    u64 descriptor = join(low[0], high[0]);
    ACTIVE_LANES
        if (join(low[l], high[l]) != descriptor)
            fail(w, "ILLEGAL_INSTRUCTION", "a warp's lanes give a wgmma different descriptors");
    if (descriptor >> 49 & 7) fail(w, "NOT_SUPPORTED", "the simulator lacks a matrix descriptor's base offset");
    make_room(w, &w->wgmmas, 8 * op->outputs);
    for (int i = 0; i < op->outputs; i++) {
        u32 first = op->p[1] ? w->id % 4 * 16 + i % 2 * 8 : i / 2 * 8, half = op->p[1] ? i / 2 : i % 2;
        for (int j = 0; j < 8; j++) {
            u32 at = op->p[0] ? operand_address(descriptor, first, 8 * half + j, true)
                              : operand_address(descriptor, first + j, half, false);
            memcpy(R(i) + 4 * j, read_shared(w, at, 16), 16);
            if (w->in_twin) continue;
            Cell *cell = w->block->cells + at / 16;
            if (cell->unfenced == w->block->fences)
                fail(w, "LAUNCH_FAILED",
                     "a wgmma reads shared memory at %#x with no fence.proxy.async since it was stored", at);
            cell->wgmmas++;
            w->wgmmas.items[w->wgmmas.end++] = (Pending){at, 16, w->wgmmas.committed, op->line};
        }
        if (op->p[0]) transpose(R(i), R(i));
    }
}

OP(commit_wgmmas) { w->wgmmas.committed++; }

/* The bytes count as read now, so another warp may only change them after a later barrier. */
OP(wait_for_wgmmas) {
    for (const Pending *read; (read = finish_next(&w->wgmmas, op->p[0]));) {
        Cell *cell = shared_cell(w, read->at, 16);
        cell->wgmmas--;
        note(w, cell, 0xffff, READ, read->line, false);
    }
    if (w->wgmmas.committed > w->retired + op->p[0]) w->retired = w->wgmmas.committed - op->p[0];
}
